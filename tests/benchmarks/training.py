"""Is the advised training step as fast as the best by hand?

    python tests/benchmarks/training.py [--quick] [deit-s] [resnet-50] [gpt-2]

The default answer must be measured. The step from a thorough answer is held to 1.05× the best by hand, and
that answer to 240 s with empty caches. With --quick, neither side compiles, and only the first goal counts.

Needs a GPU, timm and transformers. Weights are random. The side by hand shares no code with the advisor.
"""

import copy
import os
import statistics
import sys
import tempfile
import time

import torch
from torch.nn.functional import cross_entropy

import precadvisor

QUICK = "--quick" in sys.argv
GOAL, LONGEST_SECONDS = 1.05, 240
ROUNDS, STEPS = (2, 3) if QUICK else (7, 20)


def build(name):
    """Return the model, a batch and the loss function, if the model needs one."""
    torch.manual_seed(0)
    if name == "gpt-2":
        import transformers

        tokens = torch.randint(50257, (8, 512), device="cuda")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
        return model.cuda(), {"input_ids": tokens, "labels": tokens.clone()}, None
    import timm

    model = timm.create_model({"deit-s": "deit_small_patch16_224", "resnet-50": "resnet50"}[name])
    batch = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(1000, (64,), device="cuda")
    return model.cuda(), batch, cross_entropy


def by_hand(model, batch, loss, way):
    """Return a bf16 step with fused AdamW, cuDNN's autotuner and, for a CNN, channels_last."""
    model, batch = copy.deepcopy(model), copy.deepcopy(batch)
    if loss and not hasattr(model, "patch_embed"):
        model.to(memory_format=torch.channels_last)
        batch = batch[0].contiguous(memory_format=torch.channels_last), batch[1]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable="graph" in way)

    def forward():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return loss(model(batch[0]), batch[1]) if loss else model(**batch).loss

    if "compiled" in way:
        forward = torch.compile(forward, mode="reduce-overhead" if "reduce-overhead" in way else None)

    def step():
        optimizer.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            forward().backward()
        optimizer.step()

    if "graph" not in way:
        for _ in range(4):
            step()
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda step=step: graph.replay()  # The step keeps alive what the graph reads.


def median_seconds(steps):
    """Time the steps in turn, after a round that warms them up."""
    times = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / STEPS)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def ask_cold(folder, model, batch, loss, **effort):
    for name in ("PRECADVISOR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = tempfile.mkdtemp(dir=folder)
    start = time.perf_counter()
    advice = precadvisor.recommend(model=model, sample=batch, loss=loss, training=True, **effort)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s: {advice.headline}")
    for each in advice.candidates:
        if each.evidence == "measured":
            figures = f"{(each.seconds or 0) * 1e3:.1f} ms, {(each.memory_bytes or 0) / 1e9:.1f} GB"
            notes = [finding.message for finding in each.findings if finding.severity == "error"]
            print(f"  {each.precision} {each.variant}: {figures}, error {each.error}", *notes)
    print(*(f"  {finding.message}" for finding in advice.findings), sep="\n", flush=True)
    return advice, seconds


def meets_goals(name, folder):
    model, batch, loss = build(name)
    advice, seconds = ask_cold(folder, model, batch, loss)
    measured = advice.best is not None and advice.best.evidence == "measured"
    ways = ["eager", "graph"]
    if not QUICK:
        advice, seconds = ask_cold(folder, model, batch, loss, effort="thorough", timeout=LONGEST_SECONDS)
        # Recording for reduce-overhead frees cuBLAS's workspaces, so it must come before the other graphs.
        ways = ["compiled, reduce-overhead", "compiled", "compiled, graph", *ways]
    torch.compiler.reset()
    steps, advised = {way: by_hand(model, batch, loss, way) for way in ways}, advice.function()
    times = median_seconds(steps | {"advised": lambda: advised(batch)})
    ratio = times["advised"] / min(times[way] for way in ways)
    print(*(f"{way} {each * 1e3:.1f} ms" for way, each in times.items()), sep="; ")
    print(f"{name}: {ratio:.2f}× the best by hand; the default answer is measured: {measured}", flush=True)
    return measured and (QUICK or (ratio <= GOAL and seconds <= LONGEST_SECONDS))


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--quick"] or ["deit-s", "resnet-50", "gpt-2"]
    with tempfile.TemporaryDirectory() as caches:
        sys.exit(sum(not meets_goals(name, caches) for name in names))
