"""llama.cpp. It is tried on GGUF files, through its own programs, and estimated otherwise."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from precadvisor.catalog.facts.checkpoints import find_scheme
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import OTHER_GPU_KINDS
from precadvisor.core.errors import Error, NoAnswer
from precadvisor.core.precisions import HALVES, PRECISIONS, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.libraries.llama_cpp.placement import placement, threads
from precadvisor.runners.base import Library, Quirks, TrialInputs
from precadvisor.runners.rule import Outcome, Verdict, rule
from precadvisor.runners.self_timed import SelfTimedRunner
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.network import Network

_USUAL = {"fp16": "F16", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_K_M"}
_PLAIN_FOUR_BITS = "Q4_0"
_WEIGHTS_PER_CORE_SECOND = {"Q4_K_M": 1.2e7}  # It searches for each block's scales; the others only round.
_ROUNDED_PER_CORE_SECOND = 1e8
_KEY_FILE = "~/.llama-key"
_LACKS_AVX2 = "This build of llama.cpp does not use the CPU's AVX2, so it is several times too slow."


@rule("requantised", "network", source="llama-quantize's help", fix="Start from 16-bit weights if you can.")
def requantised(runner: "_Runner", setting: Setting) -> Verdict | None:
    """Quantising weights that are already quantised adds the second error to the first. llama.cpp's converter
    does not read AWQ, bitsandbytes or MLX at all, so there the advice is for the original checkpoint."""
    network = runner.workload
    if network.model.stored_in not in QUANTISED or network.comes_in(setting) or not setting.options:
        return None
    if runner.needs_original:
        fix = "Take a GGUF release of the model, or convert its 16-bit original."
        return Verdict("llama.cpp cannot convert this checkpoint's scheme.", "warning", fix=fix)
    return Verdict(f"It is made from {network.model.stored_in} weights, so their errors add up.", "warning")


@rule("gguf-needed", "network", source="behaviour of llama.cpp, build 9222")
def gguf_needed(runner: "_Runner", outcome: Outcome) -> Verdict | None:
    """llama.cpp reads only GGUF files. Most models are published as such, and its convert_hf_to_gguf.py makes
    one from a checkpoint whose design it knows."""
    if runner.workload.model.in_ollama:
        message = "Ollama is estimated as llama.cpp is. What the tag holds is unconfirmed, and may change."
        return Verdict(message, fix=f"`ollama show {runner.workload.model.name}` prints it.")
    if runner.file:
        return None
    return Verdict("llama.cpp needs a GGUF file, and is timed only on one. Most models are published so.")


@rule(
    "build-without-avx2",
    "network",
    source="conda-forge's build 9222 for x86-64, which has only SSE3",
    fix="Take a release from its own repository, or build it here.",
)
def build_without_avx2(runner: "_Runner", outcome: Outcome) -> Verdict | None:
    """A build of llama.cpp for the oldest x86 processors is several times slower, and ranks the schemes
    differently. Its times are still what you would get from it."""
    remarks = (finding.message for candidate in outcome.candidates for finding in candidate.findings)
    return Verdict(_LACKS_AVX2, "warning") if _LACKS_AVX2 in remarks else None


@rule(
    "llama-cpp-too-old",
    "network",
    source="https://github.com/ggml-org/llama.cpp/pull/16039",
    fix="Update llama.cpp to a build from October 2025 or later.",
)
def llama_cpp_too_old(runner: "_Runner", outcome: Outcome) -> Verdict | None:
    """A trial tells llama-bench which device to use, which it has accepted since September 2025."""
    if not (runner.file and runner.too_old):
        return None
    return Verdict("This build of llama.cpp is too old to be timed, so its times are estimated.", "warning")


@rule(
    "llama-cpp-slots",
    "network",
    source="build 9222 refuses more: n_seq_max must be <= 256",
    fix="To run them all at once, start more servers, or use vLLM.",
)
def llama_cpp_slots(runner: "_Runner", outcome: Outcome) -> Verdict | None:
    """llama.cpp runs at most 256 sequences at once. A larger batch is served in turns."""
    if (batch := runner.workload.batch) <= runner.most_sequences:
        return None
    return Verdict(f"llama.cpp runs {runner.most_sequences} of the {batch:,} sequences at a time.", "warning")


class _Runner(SelfTimedRunner):
    """Times a GGUF file with llama.cpp's programs, and writes the commands that make and serve one."""

    most_sequences = 256
    languages = ("python", "cpp")  # Its snippet is a command, whatever the caller's language.
    runs_in_place = True
    candidate_rules = (requantised,)
    answer_rules = (gguf_needed, build_without_avx2, llama_cpp_too_old, llama_cpp_slots)

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether it is a language model of known structure. A torch module must have a path."""
        structure = workload.structure  # It has a path if the module was loaded from a folder.
        return structure is not None and (workload.model.origin != "module" or bool(structure.path))

    @property
    def file(self) -> str | None:
        """The path of the user's GGUF file, or None if the model was given in another form."""
        structure = self.workload.structure
        return structure.path if structure and structure.in_gguf else None

    @property
    def too_old(self) -> bool:
        """Whether the installed build lacks the flags that a trial needs."""
        return bool(self.installation and self.installation.too_old)

    @property
    def needs_original(self) -> bool:
        """Whether llama.cpp cannot convert the checkpoint's scheme, and so needs its 16-bit original."""
        given = self.workload.structure and self.workload.structure.scheme
        return bool(given and not given.converts)

    def settings(self) -> Sequence[Setting]:
        """Return the usual quantisation schemes. For a quantised model, leave out those that are wider."""
        assert self.workload.structure
        given = self.workload.structure.scheme
        usual = [self._setting(*pair) for pair in (*_USUAL.items(), ("int4", _PLAIN_FOUR_BITS))]
        if given is None:
            return usual
        own = self._setting(given.precision, given.name)
        if self.workload.model.in_ollama:
            return [own]
        if self.file:
            narrower = [
                s for s in usual if (to := find_scheme(s.precision, *s.options)) and to.bits <= given.bits
            ]
            return list(dict.fromkeys([own, *narrower]))
        # The converter keeps a checkpoint's 4-bit floats, and widens the other schemes.
        if given.precision == "fp4" and given.converts:
            return [own]
        return [s for s in usual if PRECISIONS[s.precision].bits <= PRECISIONS[given.precision].bits]

    def _setting(self, precision: str, scheme: str) -> Setting:
        """Return the llama.cpp setting whose one option is the quantisation scheme."""
        return Setting(self.library, precision, (scheme,))

    def default(self) -> Setting:
        """Return the first setting, which for a GGUF file is its own scheme."""
        return self.settings()[0]

    def can_try(self, setting: Setting) -> bool:
        """Return whether there is a GGUF file to run, and llama.cpp is new enough."""
        return bool(self.file) and not self.too_old

    def function(self, setting: Setting) -> NoReturn:
        """Raise `NoAnswer`, as llama.cpp cannot be returned as a Python function."""
        raise NoAnswer("llama.cpp is a set of programs, and has no function. The snippet has its commands.")

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the quantised GGUF file, or None if the model needs no converting."""
        return None if self.workload.comes_in(setting) else self.workload.model.digest

    def build_guess(self, setting: Setting) -> float:
        """Guess the seconds that quantising takes, from the number of weights and of threads."""
        rate = _WEIGHTS_PER_CORE_SECOND.get(str(setting.variant), _ROUNDED_PER_CORE_SECOND)
        return self.workload.model.parameters / rate / threads(self.device)

    def slow_build_seconds(self, setting: Setting) -> float:
        """Guess the seconds to convert an FP16 model to BF16 or the reverse. Return 0 for any other setting.

        Such a copy is as large as the original file, and is seldom faster.
        """
        recast = setting.precision in HALVES and self.workload.model.stored_in in HALVES
        return self.build_guess(setting) if recast and not self.workload.comes_in(setting) else 0

    def build(self, setting: Setting, operands: Sequence[object], folder: Path) -> None:
        """Quantise the GGUF file into the folder, after checking that the disk has room."""
        from precadvisor.libraries.llama_cpp.programs import quantise

        assert self.workload.structure
        from precadvisor.runners.builds import check_room

        check_room(folder, self.workload.structure.stored_bytes(self.workload.bits(setting)))
        quantise(str(self.file), self._gguf_path(setting, folder), str(setting.variant), self.device)

    def write(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Raise `Error`, as there is no folder to save: the snippet makes the GGUF file."""
        raise Error("its snippet makes the GGUF file, which is all that there is to ship")

    def _gguf_path(self, setting: Setting, build: Path) -> Path:
        """Return the setting's GGUF file: the user's own, or the quantised copy in the folder `build`."""
        return Path(str(self.file)) if self.workload.comes_in(setting) else build / "model.gguf"

    @property
    def _flags(self) -> list[str]:
        """The flags that put llama.cpp's work on this device."""
        return placement(self.device, self.installation)

    def time_calls(self, setting: Setting, build: Path, part: Network, repeats: int) -> list[float]:
        """Benchmark the setting's GGUF file with llama.cpp, and return the seconds of each repeat.

        `part` is the phase to time, prompt processing or decoding, with its token count and batch size.
        `build` is the folder of the quantised file.
        """
        from precadvisor.libraries.llama_cpp.programs import time_calls

        model, tokens = self._gguf_path(setting, build), part.shape[0]
        return time_calls(model, self._flags, tokens, part.batch, decoding=part.decoding, repeats=repeats)

    def handicap(self) -> str | None:
        """Return a warning if this build of llama.cpp lacks the CPU's AVX2, and otherwise None."""
        from precadvisor.libraries.llama_cpp.programs import lacks_avx2

        return _LACKS_AVX2 if lacks_avx2(Path(str(self.file)), self._flags, self.device) else None

    def save_reference(self, text: Path, tokens: int, folder: Path) -> None:
        """Run the original file on the text, and save its logits in the folder as the reference."""
        from precadvisor.libraries.llama_cpp.programs import CHUNK_TOKENS, save_logits

        save_logits(Path(str(self.file)), self._flags, text, tokens // CHUNK_TOKENS, folder / "logits")

    def errors(self, setting: Setting, build: Path, reference: Path) -> dict[str, float]:
        """Return the KL divergence and top-1 error of the setting's GGUF file, against reference logits.

        `build` is the folder of the quantised file, and `reference` that of the original model's logits.
        """
        from precadvisor.libraries.llama_cpp.programs import compare_logits

        return compare_logits(self._gguf_path(setting, build), self._flags, reference / "logits")

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the shell commands that serve the model, and that make its file from a given GGUF."""
        if not (self.file or self.workload.model.in_ollama):
            return self._serving(f"model-{setting.variant}.gguf")
        return self._commands(setting)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a shell script that makes the GGUF file if need be, and serves it."""
        model = self.workload.model
        tag = "ollama" if model.in_ollama else model.origin
        return Snippet("llama_cpp.sh", [tag], {"commands": self._commands(setting)})

    def _commands(self, setting: Setting) -> list[str]:
        """Return the shell commands that make the setting's GGUF file, if needed, and serve it."""
        network, scheme = self.workload, str(setting.variant)
        assert network.structure
        if network.model.in_ollama:
            return [f"ollama run {shlex.quote(network.model.name)}"]
        given, naming = _shell_quoted(network.structure.path), _unused_name("model", f"model-{scheme}.gguf")
        if self.file and network.comes_in(setting):
            return self._serving(given or "MODEL_FILE")
        if self.file:
            again = " --allow-requantize" if network.model.stored_in in QUANTISED else ""
            making = [f'llama-quantize{again} {given or "MODEL_FILE"} "$model" {scheme}']
        else:
            folder = "ORIGINAL_16_BIT_FOLDER" if self.needs_original else given or "MODEL_FOLDER"
            kind = "auto" if setting.precision in ("int4", "fp4") else scheme.lower()
            converting = f"python convert_hf_to_gguf.py {folder} --outtype {kind} --outfile"
            making = [f'{converting} "$model"']
            if setting.precision == "int4":
                quantising = f'llama-quantize "$wide" "$model" {scheme}'
                making = [_unused_name("wide", "model.gguf"), f'{converting} "$wide"', quantising]
        return [naming, *making, *self._serving('"$model"')]

    def _serving(self, model: str) -> list[str]:
        """Return the shell commands that start llama-server on the GGUF file `model`, with an API key.

        Without a key, any web page could use the server.
        """
        network = self.workload
        assert network.structure
        context = max(self.longest_context or (network.shape[0] // 256 + 1) * 256, network.shape[0])
        slots = min(network.batch, self.most_sequences)
        total = min(min(context, network.structure.longest or context) * slots, 2**30)
        flags = " ".join(self._flags)
        return [
            f"test -s {_KEY_FILE} || (umask 077; od -An -N16 -tx8 /dev/urandom | tr -d ' ' > {_KEY_FILE})",
            f"llama-server -m {model} {flags} -c {total} -np {slots} --api-key-file {_KEY_FILE}",
        ]


def _unused_name(variable: str, name: str) -> str:
    """Return shell code that sets the variable to a name that no file has, as llama.cpp overwrites files."""
    return f'{variable}={name}; while [ -e "${variable}" ]; do {variable}=new-${variable}; done'


def _shell_quoted(path: str | None) -> str | None:
    """Return the path quoted for the shell, or None if it is missing or not printable."""
    return shlex.quote(path) if path and path.isprintable() else None


def _locate() -> Installation | None:
    """Find llama.cpp's installed programs."""
    from precadvisor.libraries.llama_cpp.programs import locate

    return locate()


LIBRARY = Library(
    name="llama.cpp",
    title="llama.cpp",
    kinds=("cpu", "gpu", *OTHER_GPU_KINDS),
    locate=_locate,
    install_command=partial(install_command, "llama.cpp"),
    runners=(_Runner,),
    quirks=Quirks(ignores_half_hardware=True),
)
