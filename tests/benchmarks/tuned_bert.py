"""Does a tuned BERT-base with one overflowing layer keep FP16's speed? python -m tests.benchmarks.tuned_bert

Needs a GPU and transformers. Weights are random. One layer's values are multiplied by a power of two, and the
weights that read them divided by it. That changes nothing in FP32, and overflows FP16 between them.
"""

import sys
import time

import torch
import transformers

import precadvisor
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.apply import convert
from tests.benchmarks.models import by_hand, interleaved

LAYER, GAIN, GOAL, TOLERANCE = "encoder.layer.5", 2**16, 1.10, 1e-2


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(use_cache=False)).eval().cuda()
    attention = model.get_submodule(LAYER).attention
    attention.self.value.weight *= GAIN
    attention.output.dense.weight /= GAIN
    *samples, fresh = torch.randint(30522, (4, 32, 256)).cuda()
    start = time.perf_counter()
    advice = precadvisor.tune(model, samples, tolerance=TOLERANCE, precisions="fp16", libraries="torch")
    print(f"{advice.headline}\n{advice.findings[0].message}\nIt took {time.perf_counter() - start:.0f} s.")
    print(f"Of {len(advice.steps)} steps, these are wide: {', '.join(advice.best.overrides)}")
    tuned, uniform = advice.function(), Setting.parse("torch", "fp16", "cuda_graph")
    graphed = convert(model, uniform, "cuda:0", False)
    calls = {
        "tuned": lambda: tuned(fresh)[0],
        "fp32": by_hand(model, fresh, "fp32", False, False, False),
        "fp16": by_hand(model, fresh, "fp16", False, False, False),
        "fp16 in a graph": by_hand(model, fresh, "fp16", False, False, True),
        "fp16 in our graph": lambda: graphed(fresh)[0],  # Which keeps the fused attention kernel.
    }
    exact, times = calls["fp32"](), interleaved(calls)
    errors = {name: float((call() - exact).norm() / exact.norm()) for name, call in calls.items()}
    for name in calls:
        print(f"  {name:18}{times[name] * 1e3:7.3f} ms, error {errors[name]:.1e}")
    ratio = times["tuned"] / min(seconds for name, seconds in times.items() if "fp16" in name)
    print(f"{ratio:.2f}× the time of all FP16 (goal {GOAL})")
    return not (ratio <= GOAL and errors["tuned"] <= TOLERANCE and LAYER in advice.findings[0].message)


if __name__ == "__main__":
    sys.exit(main())
