"""Is the pick for decoding on a GPU as fast as the best setting by hand? python tests/benchmarks/decoding.py

Needs transformers and torchao. The model is Llama 3.2 1B with random weights. By hand, each setting has a
process of its own and is timed through `generate`. They compile side by side, and are then timed in turn.
"""

import multiprocessing
import statistics
import sys
import time

import precadvisor

CONTEXT, FEW, MANY, ROUNDS, GOAL = 512, 8, 72, 5, 1.10
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
QUANTISERS = {
    "bf16": None,
    "int8": lambda q: q.Int8WeightOnlyConfig(),
    "fp8": lambda q: q.Float8WeightOnlyConfig(),
    "int4": lambda q: q.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
}


def by_hand(precision, pipe):
    """Answers each request with the seconds that one more token takes."""
    import torch
    import transformers
    from torchao import quantization

    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).bfloat16().eval()
        prompt = torch.randint(1000, (1, CONTEXT - MANY // 2))
    if quantiser := QUANTISERS[precision]:
        quantization.quantize_(model, quantiser(quantization))

    def seconds(tokens):
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, cache_implementation="static")
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds(MANY)
    while pipe.recv():
        pipe.send((seconds(MANY) - seconds(FEW)) / (MANY - FEW))


def times_by_hand():
    pipes = {}
    for precision in QUANTISERS:
        pipes[precision], theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=by_hand, args=(precision, theirs)).start()
        theirs.close()

    def token_seconds(pipe):
        pipe.send(True)
        return pipe.recv()

    rounds = [{name: token_seconds(pipe) for name, pipe in pipes.items()} for _ in range(1 + ROUNDS)]
    for pipe in pipes.values():
        pipe.send(False)
    for process in multiprocessing.active_children():
        process.join()
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in pipes}


def main():
    start = time.perf_counter()
    limits = {"libraries": "torch", "precisions": list(QUANTISERS), "effort": "thorough", "timeout": 600}
    advice = precadvisor.recommend("llm-decode", model="llama-3.2-1b", shape=CONTEXT, **limits)
    print(f"{advice.headline}\nIt took {time.perf_counter() - start:.0f} s.")
    for c in advice.candidates:
        stated = (
            f"{c.seconds * 1e3:.2f} ms, built in {c.build_seconds or 0:.0f} s" if c.seconds else c.findings
        )
        print(f"  {c.precision} {c.variant or ''}: {c.status}, {c.evidence}, {stated}", flush=True)
    times = times_by_hand()
    print("By hand:", ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in times.items()))
    ratio = times[advice.precision] / min(times.values())
    print(f"The pick takes {ratio:.2f}× the best time (goal {GOAL}).")
    return ratio > GOAL or "compiled" not in advice.variant


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.exit(main())
