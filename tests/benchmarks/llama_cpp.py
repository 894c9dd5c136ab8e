"""Our trials of a pretrained model through llama.cpp, against llama-bench run alone.

    python -m tests.benchmarks.llama_cpp FOLDER

The folder holds HuggingFaceTB/SmolLM2-135M-Instruct, and gets its GGUF files. On a machine with
hyperthreads, use taskset to leave it one for each core.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import precadvisor
from tests.language_models import save_gguf

SCHEMES, CONTEXTS = ("F16", "Q8_0", "Q4_K_M"), range(64, 75)  # Each is a new question, with the same builds.


def convert(folder):
    from safetensors.torch import load_file

    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]

    def add_vocabulary(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    weights = {name: w.float().numpy() for name, w in load_file(folder / "model.safetensors").items()}
    save_gguf(folder / "F16.gguf", json.loads((folder / "config.json").read_text()), weights, add_vocabulary)
    for scheme in SCHEMES[1:]:
        command = ["llama-quantize", folder / "F16.gguf", folder / f"{scheme}.gguf", scheme]
        subprocess.run(command, capture_output=True, check=True)


def alone(model, tokens, decoding):
    """Seconds for one call."""
    sizes = ["-p", 0, "-n", 16, "-d", tokens] if decoding else ["-p", tokens, "-n", 0]
    sizes += ["-fa", 1]  # As llama-server runs it.
    command = ["llama-bench", "-m", model, *sizes, "-t", len(os.sched_getaffinity(0)), "-r", 3, "-o", "json"]
    rates = json.loads(subprocess.run(list(map(str, command)), capture_output=True).stdout)[0]["samples_ts"]
    return (1 if decoding else tokens) / statistics.median(rates)


def main(folder):
    if not (folder / "F16.gguf").exists():
        convert(folder)
    for workload in ("llm-decode", "llm-prefill"):
        ratios, last = {scheme: [] for scheme in SCHEMES}, {}
        for tokens in CONTEXTS:  # In turn, so that drift hits both alike.
            question = {"shape": tokens, "device": "cpu", "tolerance": 0.5, "timeout": 900}
            advice = precadvisor.recommend(workload, model=folder / "F16.gguf", **question)
            last = {c.variant: c for c in advice.candidates if c.evidence == "measured"}
            for scheme in SCHEMES:
                theirs = alone(folder / f"{scheme}.gguf", tokens, workload == "llm-decode")
                ratios[scheme].append(last[scheme].seconds / theirs)
        for scheme, own in ratios.items():
            each = ", ".join(f"{ratio:.2f}" for ratio in own)
            figures = f"{last[scheme].seconds:.3g} s, kl {last[scheme].error:.2g}"
            print(f"{workload} {scheme}: {statistics.median(own):.2f} of its time alone ({each}); {figures}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
