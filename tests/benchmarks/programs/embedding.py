"""Embeds batches with a small transformer."""

import torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 2).eval()
total = torch.zeros(384)
with torch.no_grad():
    for _ in range(80):
        batch = torch.randn(16, 64, 384) + torch.linspace(-1, 1, 384)
        embedded = model(batch)
        total += embedded.mean((0, 1))
print(total.norm().item(), total.max().item())
