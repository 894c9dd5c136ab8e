"""Is the pick for decoding on a GPU as fast as the best setting by hand? python tests/benchmarks/decoding.py

Needs transformers and torchao. The model is Llama 3.2 1B with random weights. By hand, each setting has a
process of its own, and decodes greedily with a static cache. They compile side by side, and are then timed in
turn. The question comes afterwards, and may find their kernels in the compiler's cache.
"""

import multiprocessing
import statistics
import sys
import time

from precadvisor.api.advising import advise
from precadvisor.api.question import parse_question

CONTEXT, TOKENS, ROUNDS, GOAL = 512, 64, 5, 1.10
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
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
        prompt = torch.randint(1000, (1, CONTEXT - TOKENS))
    if quantiser := QUANTISERS[precision]:
        quantization.quantize_(model, quantiser(quantization))
    cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT + 1)
    step = model.get_compiled_call(None)

    @torch.no_grad()
    def token_seconds():
        cache.reset()
        token = model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(TOKENS):
            token = step(token, past_key_values=cache, use_cache=True).logits.argmax(-1)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / TOKENS

    print(f"By hand, {precision} compiled in {token_seconds() * TOKENS:.0f} s", flush=True)
    while pipe.recv():
        pipe.send(token_seconds())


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
    times = times_by_hand()
    print("By hand:", ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in times.items()))
    limits = {"libraries": "torch", "precisions": list(QUANTISERS), "effort": "thorough", "timeout": 600}
    question = parse_question("llm-decode", model="llama-3.2-1b", shape=CONTEXT, **limits)
    start = time.perf_counter()
    advice = advise(
        question, lambda doing: print(f"  {time.perf_counter() - start:4.0f} s: {doing}", flush=True)
    )
    print(f"{advice.headline}\nIt took {time.perf_counter() - start:.0f} s.")
    for c in advice.candidates:
        stated = (
            f"{c.seconds * 1e3:.2f} ms, built in {c.build_seconds or 0:.0f} s" if c.seconds else c.findings
        )
        print(f"  {c.precision} {c.variant or ''}: {c.status}, {c.evidence}, {stated}", flush=True)
    ratio = times[advice.precision] / min(times.values())
    print(f"The pick takes {ratio:.2f}× the best time (goal {GOAL}).")
    return ratio > GOAL or "compiled" not in advice.variant


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.exit(main())
