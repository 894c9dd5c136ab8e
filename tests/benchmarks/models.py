"""Is applied advice as fast as the best setting that exhaustive timing finds?

    python tests/benchmarks/models.py [--thorough] [NAME:BATCH ...]

With --thorough, both sides also have torch.compile, and the answer is held to 1.05× and 150 s.

Needs a GPU, timm and transformers. Weights are random. The exhaustive side shares no code with the advisor.
"""

import copy
import itertools
import random
import statistics
import sys
import time

import torch

import precadvisor

CASES = (
    "resnet18:1",
    "resnet18:128",
    "resnet50:1",
    "resnet50:64",
    "mobilenetv2_100:1",
    "mobilenetv2_100:128",
    "bert:8",
    "padded-bert:8",
    "torch-encoder:8",
)
THOROUGH = "--thorough" in sys.argv
THOROUGH_CASES = (
    "resnet50:64",
    "convnext_tiny:64",
    "efficientnet_b0:64",
    "bert-256:32",
    "vit_base_patch16_224:64",
)
GOAL, LONGEST_SECONDS = (1.05, 150) if THOROUGH else (1.10, 31)
TOLERANCE, ROUNDS, BURST_SECONDS = 1e-2, 5, 0.02
TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Padded(torch.nn.Module):
    """BERT as it is usually called, with a mask for the padding."""

    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, tokens):
        return self.bert(tokens, attention_mask=tokens != 0)


def build(name, batch):
    torch.manual_seed(0)
    if name == "torch-encoder":
        layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
        return "transformer", torch.nn.TransformerEncoder(layer, 12), torch.randn(batch, 128, 768)
    if "bert" in name:
        import transformers

        model = transformers.BertModel(transformers.BertConfig(use_cache=False))
        tokens = torch.randint(30522, (batch, 256 if name == "bert-256" else 128))
        if name == "padded-bert":
            model, tokens[::2, 100:] = Padded(model), 0
        return "transformer", model, tokens
    import timm

    return "cnn", timm.create_model(name), torch.randn(batch, 3, 224, 224)


def first_output(result):
    return result if torch.is_tensor(result) else result[0]


def use_tf32(allowed):
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
    torch.backends.cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"


def by_hand(model, x, precision, autocast, channels_last, graphed, compiled=False):
    """Like applied advice, it takes and returns FP32."""
    dtype = torch.float32 if autocast else TYPES[precision]
    layout = torch.channels_last if channels_last else torch.preserve_format
    model = copy.deepcopy(model).to(dtype, memory_format=layout)
    model = torch.compile(model) if compiled else model

    def eager():
        use_tf32(precision == "tf32")
        given = x.to(dtype, memory_format=layout) if x.is_floating_point() else x
        with torch.autocast("cuda", TYPES[precision] if autocast else None, autocast, cache_enabled=False):
            return first_output(model(given)).float()

    eager()
    if not graphed:
        return eager
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = eager()

    def replay():
        graph.replay()
        return output

    replay.keeps = eager  # The graph reads the weights.
    return replay


def every_setting(model, x):
    for precision, *switches in itertools.product(TYPES, *[(False, True)] * 3):
        autocast, channels_last, _ = switches
        if (autocast and TYPES[precision] == torch.float32) or (channels_last and x.ndim != 4):
            continue
        names = itertools.compress(("autocast", "channels_last", "graph"), switches)
        yield " ".join([precision, *names]), by_hand(model, x, precision, *switches)
    for graphed in (False, True) * THOROUGH:
        yield (
            "fp16 compiled" + " graph" * graphed,
            by_hand(model, x, "fp16", False, x.ndim == 4, graphed, True),
        )


def burst(call, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(calls):
    repeats = {name: max(2, round(BURST_SECONDS / burst(call, 1))) for name, call in calls.items()}
    # A GPU's clock depends on what it has just run, so no call keeps the same predecessor.
    orders = [random.Random(seed).sample(list(calls), len(calls)) for seed in range(ROUNDS)]
    rounds = [{name: burst(calls[name], repeats[name]) for name in order} for order in orders]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


@torch.no_grad()
def measure(case):
    name, batch = case.split(":")
    workload, model, x = build(name, int(batch))
    model, x = model.eval().cuda(), x.cuda()
    torch.compiler.reset()
    effort = {"effort": "thorough", "timeout": 300} if THOROUGH else {}
    start = time.perf_counter()
    advice = precadvisor.recommend(workload, model=model, sample=x, device="cuda:0", **effort)
    asked = time.perf_counter() - start
    for finding in advice.findings:
        if finding.severity != "info":
            print(f"{case:20} {finding.message}")
    for c in (c for c in advice.candidates if c.evidence == "measured" and c.build_seconds):
        print(
            f"{case:20} {c.precision} {c.variant}: {c.seconds * 1e3:.3f} ms, built in {c.build_seconds:.0f} s"
        )
    applied = advice.function()
    calls = {"applied": lambda: first_output(applied(x)), **dict(every_setting(model, x))}
    exact = first_output(copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x))
    errors = {name: float((call() - exact).norm() / exact.norm()) for name, call in calls.items()}
    times = interleaved(calls)
    best = min((name for name in times if name != "applied" and errors[name] <= TOLERANCE), key=times.get)
    ratio, gain = times["applied"] / times[best], times["fp32"] / times["applied"]
    passed = ratio <= GOAL and gain >= 1 and errors["applied"] <= TOLERANCE and asked <= LONGEST_SECONDS
    print(
        f"{case:20} advised {advice.precision} {advice.variant} in {asked:.0f} s: "
        f"{times['applied'] * 1e3:.3f} ms, "
        f"error {errors['applied']:.1e}; best of {len(times) - 1} is {best}: {times[best] * 1e3:.3f} ms; "
        f"{ratio:.2f}× its time; {gain:.1f}× as fast as fp32; {'ok' if passed else 'MISS'}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    named = [case for case in sys.argv[1:] if ":" in case]
    results = [measure(case) for case in named or (THOROUGH_CASES if THOROUGH else CASES)]
    sys.exit(not all(results))
