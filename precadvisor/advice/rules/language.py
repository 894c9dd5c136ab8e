"""Rules for language models that generate text."""

from dataclasses import replace

from precadvisor.advice.case import Case
from precadvisor.advice.choose import is_needed
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.catalog.facts.checkpoints import find_scheme
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.precisions import HALVES, PRECISIONS, QUANTISED
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial
from precadvisor.core.units import format_bytes, format_seconds, version_numbers
from precadvisor.runners.network import Quantisation
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, unsupported

_MUCH_SLOWER = 1.5
_LAST_RESORTS = ("Q3_K_M", "Q2_K")


def format_weights(count: float) -> str:
    """Format a number of weights, as in "8.03 billion"."""
    return f"{count / 1e9:.3g} billion" if count >= 1e9 else f"{count / 1e6:.3g} million"


def format_context(case: Case, setting: Setting) -> str | None:
    """Describe the longest context that fits, as in "a context of up to 21,000 tokens"."""
    fit = case.fit
    if not (fit and (tokens := fit.stated_context(setting))):
        return None
    each = " for each sequence" if case.workload.batch > 1 else ""
    if tokens == fit.structure.longest:
        return f"its whole context of {tokens:,} tokens{each}"
    return f"a context of up to {tokens:,} tokens{each}"


@candidate_rule("comes-quantised", "network", source=OUR_METHOD, fix="Ask about the original checkpoint.")
def comes_quantised(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A checkpoint runs in its own precision or a lower one. Widening its weights restores no accuracy."""
    scheme = case.fit and case.fit.structure.scheme
    if not scheme or candidate.status != "unsupported":
        return None
    if PRECISIONS[candidate.precision].bits <= PRECISIONS[scheme.precision].bits:
        return None
    return unsupported(
        f"The model comes in {scheme.precision} ({scheme.name}), and widening it gains nothing."
    )


@candidate_rule("only-unpacked", "network", source="vLLM's guide to quantisation, as recalled")
def only_unpacked(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Tensor cores multiply in FP8 from compute capability 8.9, and in FP4 from 10.0. Elsewhere those weights
    are unpacked as they are read, as 4-bit integers are everywhere. That speeds up decoding, which waits for
    memory, and not a prompt, which waits for arithmetic and can get slower."""
    setting = setting_of(candidate)
    scheme = case.fit and case.fit.network.scheme_of(setting)
    if not scheme or candidate.precision not in ("fp8", "fp4", "int4"):
        return None
    capability, lowest = case.device.capability, version_numbers(scheme.computes_from or "")
    if lowest and (capability >= lowest if capability else scheme.precision in case.device.tensor_precisions):
        return Verdict(f"This GPU has tensor cores for {scheme.precision}, so prompts can gain too.")
    return Verdict(
        f"Its {scheme.precision} weights are unpacked as they are read: decoding gains, but prompts may not."
    )


@candidate_rule(
    "slow-scheme",
    "network",
    source="https://huggingface.co/datasets/derekl35/quantization-benchmarks",
    fix="For speed, take an AWQ, GPTQ or GGUF release of the model.",
)
def slow_scheme(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """bitsandbytes saves memory and costs time: Llama 3.1 8B decodes 24 tokens a second in NF4, and 39 in
    BF16. torchao's INT4 loses as much until it is compiled."""
    scheme = case.fit and case.fit.network.scheme_of(setting_of(candidate))
    if not (scheme and scheme.slow):
        return None
    return Verdict("bitsandbytes saves memory, but its kernels are slower than 16 bits.", "warning")


@candidate_rule("torchao-release", "network", source="the sources in database/library_limits.toml")
def torchao_release(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """INT4 weights in PyTorch are packed by torchao, whose keyword for the format is newer than the type."""
    setting = setting_of(candidate)
    if setting.precision != "int4" or Quantisation.WEIGHT_ONLY not in setting.options:
        return None
    if not case.fit or case.fit.network.is_packed:
        return None
    version = library_limit("torchao_int4_packing")["from_version"]
    return Verdict(f"int4_packing_format needs torchao {version}.", fix=f'pip install "torchao>={version}"')


@answer_rule(
    "size-unsure", "network", source=OUR_METHOD, fix="Give the folder with its weights, or a GGUF file."
)
def size_unsure(case: Case, outcome: Outcome) -> Verdict | None:
    """If a config.json has a structure or a quantisation method that we do not know, its size leaves that
    out. Its smallest setting is then ruled out only if it needs over three times the free memory."""
    if not (case.fit and (uncertainty := case.fit.structure.uncertainty)):
        return None
    return Verdict(f"The model's size is uncertain, as {uncertainty}.", "warning")


@answer_rule(
    "mlx-checkpoint",
    "network",
    source="mlx-lm 0.32, and https://github.com/ggml-org/llama.cpp/issues/14467",
    fix="To run it unchanged: mlx_lm.generate --model MODEL_FOLDER",
)
def mlx_checkpoint(case: Case, outcome: Outcome) -> Verdict | None:
    """A checkpoint that MLX has quantised loads in MLX, and in neither vLLM nor llama.cpp. We give its size,
    and advise on the same model in llama.cpp."""
    if not (case.fit and (scheme := case.fit.structure.scheme) and scheme.form == "mlx"):
        return None
    size = format_bytes(case.fit.structure.stored_bytes(lambda matrix: matrix.bits))
    return Verdict(f"It is an MLX checkpoint with {size} of weights. We do not estimate MLX.", "warning")


def describe_memory_use(case: Case, outcome: Outcome) -> Verdict:
    """Say how much memory the weights and KV cache take in the pick, or else in the smallest setting."""
    fit = case.fit
    assert fit
    offered = [setting for setting in case.settings() if case.runners.offer(setting)]
    setting = setting_of(outcome.best) if outcome.best else min(offered, key=fit.needed, default=None)
    setting, structure = setting or Setting("", "fp16"), fit.structure
    weights, scheme = fit.weight_bytes(setting), fit.network.scheme_of(setting)
    bits = 8 * weights / structure.parameters
    each = f", at {bits:.2g} bits each," if setting.precision in QUANTISED else ""
    name = scheme.name if scheme and scheme.form == "gguf" else setting.precision
    message = (
        f"In {name} the weights{each} take {format_bytes(weights)} "
        f"and the KV cache {format_bytes(fit.network.cache_bytes(setting.precision))}"
    )
    if not fit.free:
        return Verdict(f"{message}.")
    left = f"the {format_bytes(fit.free)} that the device leaves free"
    if fit.needed(setting) <= fit.free:
        return Verdict(f"{message}, which fits with the runtime in {left}.")
    verb = "may not" if structure.uncertainty else "does not"
    message += f"; with the runtime, that {verb} fit in {left}."
    return Verdict(message, "warning", fix=_way_to_fit(case, setting))


def _way_to_fit(case: Case, setting: Setting) -> str:
    """Suggest how to make a model fit: a shorter context, a smaller scheme or offloading."""
    fit = case.fit
    assert fit
    if context := format_context(case, setting):
        return f"There is room for {context}."
    for name in _LAST_RESORTS:
        smaller = setting._replace(precision="int4", options=(name,))
        if (scheme := find_scheme("int4", name)) and fit.needed(smaller) <= (fit.free or 0):
            return f"A GGUF file in {name} would fit, at a published KL divergence of {scheme.kl:g}."
    if fit.structure.active_share < 1 and case.on_accelerator:
        return "llama.cpp's --cpu-moe keeps the experts in the host's memory, and runs them there."
    offloading = " With a lower -ngl, llama.cpp runs some layers on the host, far more slowly."
    return "Use a smaller model or a larger device." + (offloading if case.on_accelerator else "")


@answer_rule("active-weights", "network", source=OUR_METHOD)
def active_weights(case: Case, outcome: Outcome) -> Verdict | None:
    """In a mixture of experts, all the weights take memory, and a token reads only its own experts'. The
    tokens of a batch or a prompt pick different ones, and soon read them all."""
    if not case.fit or (structure := case.fit.structure).active_share == 1:
        return None
    stored, active = map(format_weights, (structure.parameters, structure.active_parameters))
    return Verdict(f"It is a mixture of experts: of its {stored} weights, a token reads {active}.")


@answer_rule("draft-layers", "network", source=OUR_METHOD)
def draft_layers(case: Case, outcome: Outcome) -> Verdict | None:
    """Layers that predict several tokens at once make the download larger, and take memory only where
    speculative decoding is turned on. A config may declare them although its files have none."""
    if not (case.fit and (size := case.fit.structure.draft_bytes)):
        return None
    return Verdict(f"Its files may hold {format_bytes(size)} more, which only speculative decoding loads.")


@answer_rule("narrower-weights", "network", source=OUR_METHOD)
def narrower_weights(case: Case, outcome: Outcome) -> Verdict | None:
    """Decoding reads the weights for each token, so at small batches their bytes decide its time. 8 and 4
    bits are considered by default only where the model comes in them, or where nothing wider fits."""
    best, question = outcome.best, case.question
    if not (case.fit and best and best.seconds) or question.precisions or question.given_tolerance:
        return None
    rivals = [
        c for c in outcome.candidates if c.library == best.library and c.error and c not in outcome.contenders
    ]
    rivals = [
        c for c in rivals if c.precision in QUANTISED and _MUCH_SLOWER * (c.seconds or 1e99) <= best.seconds
    ]
    if not (rival := min(rivals, key=lambda candidate: candidate.error or 0, default=None)):
        return None
    return Verdict(
        f"{rival.precision} ({rival.variant}) should be {best.seconds / (rival.seconds or 1):.1f}× as fast.",
        fix=f"Ask with --precision {rival.precision}, or give a --tolerance.",
    )


@answer_rule("other-phase", "network", source=OUR_METHOD)
def other_phase(case: Case, outcome: Outcome) -> Verdict | None:
    """Decoding waits for memory and a prompt for arithmetic, so the best setting for one can be a poor one
    for the other. On a Zen 4, PyTorch decodes SmolLM2 1.6× as fast in FP16 as in BF16, and takes eight times
    as long over a prompt."""
    best = outcome.best
    if not (case.fit and best):
        return None
    network = case.fit.network.phase(case.workload.shape[0], decoding=not case.fit.network.decoding)
    other = replace(case, question=case.question._replace(workload=network), trials={})
    rivals = [c for c in outcome.candidates if c.library == best.library and c.status == "ok"]
    rivals = [c for c in rivals if c in outcome.contenders or c.precision in HALVES]
    times = {
        setting: other.estimator.estimate(setting).seconds for setting in map(setting_of, (best, *rivals))
    }
    own, quickest = times[setting_of(best)], min(times, key=times.__getitem__)
    if own < _MUCH_SLOWER * times[quickest]:
        return None
    work = "each token that it decodes" if network.decoding else f"a prompt of {network.shape[0]:,} tokens"
    return Verdict(
        f"For {work} we estimate {format_seconds(own)}, and only {format_seconds(times[quickest])} "
        f"in {str(quickest).partition(' ')[2]}.",
        "warning",
        fix=f"If that matters more, ask with --workload {network.name}.",
    )


@answer_rule("published-quality", "network", source="the sources in database/schemes.toml")
def published_quality(case: Case, outcome: Outcome) -> Verdict | None:
    """Without a trial on the model's own weights, a scheme's kl and top1 are figures that were published for
    another model, mostly Llama 3 8B. Small models lose more, and large ones less."""
    best = outcome.best
    if not (case.fit and best and best.precision in QUANTISED and best.error_evidence == "estimated"):
        return None
    if is_needed(best):
        return None  # That finding says so.
    return Verdict("Its error is a published figure for the scheme, and was not measured on this model.")
