"""Trains a classifier on made-up data."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(512, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 10)

    def forward(self, x):
        return self.last(torch.relu(self.second(torch.relu(self.first(x)))))


def train(model, optimizer, batches):
    total = 0.0
    for x, y in batches:
        optimizer.zero_grad()
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(batches)


torch.manual_seed(0)
data = torch.randn(16384, 512)
batches = list(zip(data.split(1024), data[:, :10].argmax(1).split(1024), strict=True))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
for _ in range(5):
    print(train(model, optimizer, batches))
