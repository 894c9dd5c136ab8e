"""llama.cpp's own programs: finding them, running them, and reading what they print."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from precadvisor.core.devices import OTHER_GPU_KINDS, Device
from precadvisor.core.errors import Error
from precadvisor.core.trial import Installation
from precadvisor.libraries.llama_cpp.placement import ALL_LAYERS, threads
from precadvisor.runners.self_timed import DECODED_TOKENS

_NEEDED = ("llama-bench", "llama-quantize", "llama-perplexity")
_MAKERS = {"gpu": "NVIDIA|Tesla|^CUDA", "amd-gpu": "AMD|Radeon", "intel-gpu": "Intel", "apple-gpu": "Apple"}
_ATTEMPTS = 3
CHUNK_TOKENS = 256  # The second half of each chunk is judged.


def _run(program: str, *arguments: object) -> str:
    """Run one of llama.cpp's programs and return all that it prints, or raise `Error` if it fails."""
    # These variables stand for flags, and would change what is measured or printed.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    done = subprocess.run(
        [shutil.which(program) or program, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=environment,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    if done.returncode:
        raise Error(f"{program}: {_first_error(done.stderr) or f'exit status {done.returncode}'}")
    return f"{done.stdout}\n{done.stderr}"


def _first_error(log: str) -> str | None:
    """Return the first error message in a log, if any. Later ones only follow from it."""
    found = re.search(r"(?im)^.*(\berror\b|failed to|you need at least|GGML_ASSERT).*$", log)
    return found and re.sub(r"^([\d.]+ [EW] )?(\w+: +)*", "", found[0].strip())


def _accelerators() -> list[tuple[str, str, str]]:
    """Return the kind, llama.cpp's name and the description of each GPU that the build can use."""
    listed = re.findall(r"(?m)^ +([A-Za-z]+\d*): (.*) \([1-9]\d* MiB", _run("llama-bench", "--list-devices"))
    return [
        (
            next((k for k, words in _MAKERS.items() if re.search(words, f"{name} {text}")), "other-gpu"),
            name,
            text,
        )
        for name, text in listed
    ]


def locate() -> Installation | None:
    """Find llama.cpp's programs on the PATH, and return their version and the devices that they support."""
    if not all(map(shutil.which, _NEEDED)):
        return None
    found = re.search(r"version: (\S+) \((.{1,40})\)", _run("llama-perplexity", "--version"))
    version, path = "+".join(found.groups()) if found else "unknown", shutil.which(_NEEDED[0])
    try:
        accelerators = _accelerators()
    except Error as error:
        if "--list-devices" not in str(error):  # A build that lacks the flag names it in its error message.
            raise
        return Installation(version, path, ("cpu", "gpu", *OTHER_GPU_KINDS), too_old=True)
    kinds = dict.fromkeys(["cpu", *(kind for kind, _, _ in accelerators)])
    return Installation(version, path, tuple(kinds), accelerators)


def lacks_avx2(model: Path, flags: Sequence[object], device: Device) -> bool:
    """Return whether the CPU has AVX2 and the installed llama.cpp was compiled without it.

    llama.cpp reports that only on loading a model, so `model` is loaded with the command-line `flags`.
    """
    if "avx2" not in device.flags:
        return False
    with suppress(Error):  # The text is too short to judge, so it stops there.
        return "AVX2 = 1" not in _perplexity(model, "system_info:.*", *flags, "-p", "x")[0]
    return False


def quantise(source: str, target: Path, scheme: str, device: Device) -> None:
    """Write a copy of a GGUF file in another quantisation scheme."""
    _run("llama-quantize", "--allow-requantize", source, target, scheme, threads(device))


def time_calls(
    model: Path, flags: Sequence[object], tokens: int, batch: int, *, decoding: bool, repeats: int
) -> list[float]:
    """Return the seconds of each repeat: of decoding one token after `tokens`, or of a prompt that long."""
    if batch > 1:
        sizes = [
            "-npp",
            tokens,
            "-ntg",
            DECODED_TOKENS if decoding else 1,
            "-npl",
            ",".join([str(batch)] * repeats),
        ]
        context = ["-c", batch * (tokens + DECODED_TOKENS + CHUNK_TOKENS), "--output-format", "jsonl"]
        rows = re.findall(
            r'\{"n_kv_max".*\}', _run("llama-batched-bench", "-m", model, *flags, *sizes, *context)
        )
        return [row["t_tg"] / DECODED_TOKENS if decoding else row["t_pp"] for row in map(json.loads, rows)]
    sizes = ["-p", 0, "-n", DECODED_TOKENS, "-d", tokens] if decoding else ["-p", tokens, "-n", 0]
    # llama-server uses flash attention where it can. A llama-bench that has no "auto" leaves it off.
    attention = ["-fa", 1] if "--flash-attn <0|1>" in _run("llama-bench", "--help") else []
    printed = _run("llama-bench", "-m", model, *flags, *attention, *sizes, "-r", repeats, "-o", "jsonl", "-v")
    found = re.search(r'"samples_ns": (\[.*?\])', printed)
    return [ns / 1e9 / (DECODED_TOKENS if decoding else 1) for ns in json.loads(found[1] if found else "[]")]


def _perplexity(model: Path, wanted: str, *arguments: object) -> re.Match[str]:
    """Run llama-perplexity, and return the match of the pattern `wanted` in its output.

    It may exit before its log is written, so it is retried. It exits with 0 even if it refuses the text.
    """
    sizes = ["-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--no-warmup"]
    for _ in range(_ATTEMPTS):
        printed = _run("llama-perplexity", "-m", model, *sizes, *arguments)
        if found := re.search(wanted, printed):
            return found
        if message := _first_error(printed):
            raise Error(f"llama-perplexity: {message}")
    raise Error("llama-perplexity printed no result")


def save_logits(model: Path, flags: Sequence[object], text: Path, chunks: int, logits: Path) -> None:
    """Save the model's logits for the first chunks of a text, for `compare_logits`."""
    flags = flags[:2] if ALL_LAYERS in flags else flags  # The original weights may not all fit the GPU.
    _perplexity(
        model, r"over \d+ chunks", *flags, "-f", text, "--chunks", chunks, "--kl-divergence-base", logits
    )


def compare_logits(model: Path, flags: Sequence[object], logits: Path) -> dict[str, float]:
    """Compare a GGUF model's logits with those saved in the file `logits`, using llama-perplexity.

    Return "kl", the KL divergence, and "top1", the share of tokens whose likeliest prediction differs. They
    are NaN if the model's output is.
    """
    # The last chunk's row has the totals: perplexity, its ratio, KL, the change in probability, and top1.
    last_row = r"(?m)^ *\d+" + r" +(\S+) ± +\S+(?: %)?" * 5 + r"\s+====== Perplexity"
    found = _perplexity(model, last_row, *flags, "--kl-divergence", "--kl-divergence-base", logits)
    return {"kl": abs(float(found[3])), "top1": 1 - float(found[5]) / 100}
