"""How much it costs a BERT-base to keep its faulty steps wide, against the same step all in FP16 by hand.

python -m tests.benchmarks.training_faults [--batch N] [--small]

The weights are random. One fault is planted in each of the forward pass, the loss and the backward pass.
`--small` is a BERT that a CPU can run.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import transformers
from torch.nn.functional import cross_entropy

import precadvisor
from tests.training.faults import FaintBranch, Gate

MOST_RATIO, ROUNDS, STEPS = 1.15, 9, 5
SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 128}
LENGTH, CLASSES = 128, 8


def faulty_bert(small):
    torch.manual_seed(0)
    config = transformers.BertConfig(num_labels=CLASSES, **(SMALL if small else {}))
    model = transformers.BertForSequenceClassification(config)
    middle = model.bert.encoder.layer[config.num_hidden_layers // 2].intermediate
    middle.dense = torch.nn.Sequential(middle.dense, Gate())
    model.classifier = torch.nn.Sequential(FaintBranch(config.hidden_size), model.classifier)
    return model.train()


def penalised_loss(output, target):
    large = output.logits * 4000
    return cross_entropy(output.logits, target) + (large * large).mean() / 1e9


def all_fp16_step(model, device):
    """Return a plain FP16 step. It overflows, so its update is skipped, which can only make it faster."""
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device)

    def step(tokens, target):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = penalised_loss(model(tokens), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def seconds_of(step, batch):
    """Reading the last loss waits for all but that step's update."""
    float(step(*batch))
    start = time.perf_counter()
    float([step(*batch) for _ in range(STEPS)][-1])
    return (time.perf_counter() - start) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    device, model = "cuda" if torch.cuda.is_available() else "cpu", faulty_bert(arguments.small)
    size = arguments.batch
    batches = [(torch.randint(30000, (size, LENGTH)), torch.randint(CLASSES, (size,))) for _ in range(3)]
    start = time.perf_counter()
    advice = precadvisor.tune(model, batches, loss=penalised_loss, precisions="fp16")
    print(f"After {time.perf_counter() - start:.0f} s: {advice.headline}")
    print(*(finding.message for finding in advice.findings), sep="\n")
    blamed = [step for step in advice.steps if step.problem]
    print(*blamed, sep="\n", flush=True)

    by_hand, tuned = all_fp16_step(copy.deepcopy(model).to(device), device), advice.function()
    batch = [each.to(device) for each in batches[0]]
    tuned.accumulate(batch)
    finite = all(
        weight.grad.isfinite().all() and weight.grad.any()
        for name, weight in model.named_parameters()
        if "key.bias" not in name
    )
    pairs = [(seconds_of(tuned, batch), seconds_of(by_hand, batch)) for _ in range(ROUNDS)]
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
    print(
        f"Tuned {ours:.1f} ms, all FP16 {theirs:.1f} ms; ratios {' '.join(f'{each:.2f}' for each in ratios)}"
    )
    goals = {
        "time": statistics.median(ratios) <= MOST_RATIO,
        "gradients": finite,
        "named": sorted(step.phase for step in blamed) == ["backward", "forward", "loss"],
    }
    print(f"Goals missed: {', '.join(name for name, met in goals.items() if not met) or 'none'}")
    return not all(goals.values())


if __name__ == "__main__":
    sys.exit(main())
