"""Writes an answer's first sentences: what to use, what that gains, and any caveats."""

import textwrap
from collections.abc import Mapping, Sequence

from precadvisor.advice.case import Case
from precadvisor.advice.choose import is_needed, wants_quantised
from precadvisor.advice.rules.accuracy import least_fp16_input
from precadvisor.advice.rules.memory_sizes import MEMORY_DECIDES
from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.core.precisions import QUANTISED, TIE, accuracy_rank, stored_as
from precadvisor.core.results import DISTURBED, Candidate, Finding, OnArrays, setting_of
from precadvisor.core.units import format_bytes, format_magnitude, join_words
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.rule import Outcome
from precadvisor.workloads.network import Network

_USUAL_MEMORY = 4 * 2**30  # Work that needs more may not fit a device whose memory is unknown.
_LONGEST_CAUSE = 300  # In characters. The findings hold a failure's whole message.


def describe_pick(pick: Candidate) -> str:
    """Name a candidate for a sentence, as in "cuDNN in fp16 (nhwc)"."""
    variant = f" ({pick.variant})" if pick.variant else ""
    return f"{LIBRARIES[pick.library].title} in {pick.precision}{variant}"


def describe_subject(work: str, device: str) -> str:
    """Name the work and the device for a sentence, as in "gemm 512×512×512 on H100"."""
    return f"{work}{',' if ',' in work else ''} on {device}"


def headline(
    case: Case,
    outcome: Outcome,
    findings: Sequence[Finding],
    on_arrays: Mapping[str, OnArrays],
    *,
    complete: bool,
) -> str:
    """Write the headline: the recommendation and its gain, or why there is none, and then the caveats."""
    subject, best = describe_subject(case.workload.describe(), case.device.name), outcome.best
    if best is None:
        sentences = [_no_answer(case, outcome, subject)]
    else:
        sentences = [f"Use {describe_pick(best)} for {subject}.", _merits(case, best, outcome.baseline)]
        sentences += [_on_fp32_arrays(case, best, on_arrays.get("fp32")), _describe_tokens(case, best)]
    sentences += [_assumed_memory(case, findings), _caveats(best, findings, complete)]
    return " ".join(filter(None, sentences))


def _no_answer(case: Case, outcome: Outcome, subject: str) -> str:
    """Write the headline for when no setting can be recommended: a failure, inaccuracy or too little memory.

    `subject` names the workload and the device, as in "gemm 512×512×512 on H100".
    """
    refusals = [f.rule for c in outcome.candidates if c.status == "unsupported" for f in c.findings]
    memory = _describe_memory(case) if "memory" in refusals else None
    failures = [
        trial.failure for c in outcome.candidates if c.status == "failed" and (trial := case.trial(c))
    ]
    inaccurate = [c for c in outcome.candidates if c.status == "inaccurate"]
    if failures:  # An estimate for a setting that never ran does not explain anything.
        inaccurate = [c for c in inaccurate if case.trial(c) and c.error_evidence != "estimated"]
    else:  # Nor does an 8-bit type that the user never had in mind.
        asked = [c for c in inaccurate if c.precision not in QUANTISED or _could_compete(case, c)]
        inaccurate = asked or ([] if memory else inaccurate)
    if inaccurate:
        return _inaccuracy(case, inaccurate, subject, memory)
    if failures:
        what = "The model" if case.workload.is_model else "Every trial"
        cause = textwrap.shorten(str(failures[0]), _LONGEST_CAUSE, placeholder=" ...").removesuffix(".")
        return f"{what} failed to run, so there is no answer for {subject}. The error was: {cause}."
    if memory and case.fit and case.fit.structure.uncertainty:
        return f"We found no way to run {subject}: its size is uncertain, but seems far over {memory}."
    return f"No allowed setting can run {subject}" + (f": it does not fit in {memory}." if memory else ".")


def _could_compete(case: Case, candidate: Candidate) -> bool:
    """Return whether the user asked for this quantised precision, or the model needs it."""
    return wants_quantised(case.question, candidate.precision) or case.needs_narrow(candidate.precision)


def _inaccuracy(case: Case, candidates: Sequence[Candidate], subject: str, memory: str | None) -> str:
    """Write the headline for when no candidate is accurate enough, saying how the closest one falls short.

    `subject` names the workload and the device. `memory` is the device's memory as text, if that ruled out
    other settings.
    """
    tolerance = case.question.tolerance
    tried = [c for c in candidates if case.trial(c) and c.error_evidence != "estimated"] or candidates
    closest = min(tried, key=lambda c: (c.error is None, c.error or 0, accuracy_rank(c.precision)))
    nothing = f"No setting that fits in {memory}" if memory else "No allowed setting"
    trial = case.trial(closest)
    rules = {finding.rule for finding in closest.findings}
    if trial and trial.overflow_layer:
        cause = f"{closest.precision} overflows in layer {trial.overflow_layer}"
    elif trial and not trial.finite:
        cause = f"the output holds infinity or NaN in {closest.precision}"
    elif "tolerance" in rules and not rules & {"overflow", "underflow"}:
        error = "an estimated error" if closest.error_evidence == "estimated" else "an error"
        return (
            f"{nothing} is accurate to {tolerance:g} for {subject}. "
            f"The closest is {describe_pick(closest)}, with {error} of {closest.error:.2g}."
        )
    else:
        refusals = [f for f in closest.findings if f.severity == "error"] or closest.findings
        worst = min(refusals, key=lambda finding: finding.rule == "tolerance")
        return f"{nothing} is safe for {subject}. For {closest.precision}: {worst.message}"
    return f"{nothing} works for {subject}: {cause}."


def _assumed_memory(case: Case, findings: Sequence[Finding]) -> str:
    """State a memory size that was guessed from the device's name, if it can decide the answer."""
    device = case.device
    if not (device.memory_bytes and any(finding.rule == MEMORY_DECIDES for finding in findings)):
        return ""
    first, *larger = sorted(device.memory_sizes_bytes)
    smallest = ", the smallest size sold" if larger and device.memory_bytes == first else ""
    return f"This assumes {device.memory_bytes / 2**30:g} GiB of memory{smallest}."


def _describe_memory(case: Case) -> str:
    """Describe the device's usable memory for a sentence."""
    if case.fit and case.fit.free:
        return f"the {format_bytes(case.fit.free)} that is free"
    return format_bytes(usable_memory(case.device) or 0)


def _describe_tokens(case: Case, best: Candidate) -> str:
    """State a language model's speed and the longest context that fits, or return "" for other work."""
    network = case.workload
    if not (isinstance(network, Network) and network.generating and best.seconds):
        return ""
    from precadvisor.advice.rules.language import format_context

    rate, estimated = network.tokens / best.seconds, best.evidence == "estimated"
    rate = float(f"{rate:.{2 if estimated else 3}g}")
    about = "about " if estimated else ""
    total = " in all" if network.batch > 1 else ""
    speed = f"{about}{rate:,g} tokens a second{total}"
    context = format_context(case, setting_of(best))
    room = f", and has room for {context}" if context else ""
    caveat = " Its size is uncertain." if case.fit and case.fit.structure.uncertainty else ""
    return f"It {'decodes' if network.decoding else 'reads'} {speed}{room}.{caveat}"


def _describe_speed(best: Candidate, baseline: Candidate) -> str:
    """Compare a candidate with the baseline, as in "1.8× as fast as cuFFT in fp32"."""
    speedup = best.speedup or 1
    about = "about " if "estimated" in (best.evidence, baseline.evidence) else ""
    speed = f"{about}{speedup:.{0 if speedup >= 9.95 else 1 if speedup > 1 else 2}f}×"
    return f"{'about' if 1 / TIE < speedup < TIE else speed} as fast as {describe_pick(baseline)}"


def _for_which_data(case: Case, best: Candidate) -> str:
    """Return the clause that says which dtype the speed-up is for, such as " on fp32 arrays", or ""."""
    dtype, stored = case.question.dtype, stored_as(best.precision)
    if dtype:
        return f" on {dtype} arrays" if stored == dtype else f" on {dtype} arrays, casts included"
    return "" if case.workload.is_model or stored == "fp32" else f" if you store your data in {stored}"


def _on_fp32_arrays(case: Case, pick: Candidate, answer: OnArrays | None) -> str:
    """Return a sentence on the best setting and speed-up for a caller who keeps their data in FP32.

    `answer` is the result for such arrays. Return "" if the user gave a dtype, or `pick` already says it all.
    """
    if case.question.dtype or not (answer and answer.best and answer.baseline):
        return ""
    best, baseline = answer.best, answer.baseline
    if setting_of(best) == setting_of(pick) and stored_as(pick.precision) == "fp32":
        return ""
    if setting_of(best) == setting_of(baseline):
        return "On fp32 arrays there is no gain, so keep to the plain call."
    casts = "" if stored_as(best.precision) == "fp32" else ", casts included"
    speed = _describe_speed(best, baseline).removesuffix(f" as {describe_pick(baseline)}")
    return f"On fp32 arrays the best is {describe_pick(best)}, {speed}{casts}."


def _merits(case: Case, best: Candidate, baseline: Candidate | None) -> str:
    """Write the sentence on why `best` is recommended: its speed, its memory and its safe input range."""
    merits, question = [], case.question
    fit, setting = case.fit, setting_of(best)
    if fit and fit.network.comes_in(setting):
        merits.append("the format that the model comes in")
    elif baseline and setting == setting_of(baseline):
        merits.append("what you get by default")
    elif baseline and best.speedup:
        merits.append(f"{_describe_speed(best, baseline)}{_for_which_data(case, best)}")
    narrowed = fit.is_needed(setting) and not fit.structure.scheme if fit else case.nothing_wider_fits
    if narrowed and is_needed(best):
        merits.append(f"the highest precision that fits in {_describe_memory(case)}")
    if (safe := best.safe_max_abs) and not (question.sample or question.max_abs):
        runner = case.runners[best.library]
        note = " (the snippet scales them)" if case.workload.scales_fp16 else ""
        if case.workload.fp16_shrinkage > 1:
            note = f" (down to {least_fp16_input(runner, question.tolerance):.2g})"
        merits.append(f"safe for input magnitudes under {format_magnitude(safe)}{note}")
    needed = fit.needed(setting) if fit else case.workload.part(0).memory(best.precision)
    if case.device.memory_bytes is None and needed > _USUAL_MEMORY:
        merits.append(f"possible only with {format_bytes(needed)} of memory free")
    return f"It is {join_words(merits, ', and').replace(' , and', ', and')}." if merits else ""


def _caveats(best: Candidate | None, findings: Sequence[Finding], complete: bool) -> str:
    """Say if the answer is an estimate, is incomplete, or was timed on a busy device."""
    unfinished = None
    if not complete:
        late = any(finding.message.startswith("The time ran out") for finding in findings)
        unfinished = "the time ran out" if late else "not everything could be measured"
    busy = "the device was busy" if any(finding.rule == DISTURBED for finding in findings) else None
    if best and best.evidence == "estimated":
        causes = [cause for cause in (unfinished, busy) if cause]
        return f"This is an estimate: {join_words(causes)}." if causes else "This is an estimate."
    sentences = []
    if unfinished:
        sentences.append(f"This answer is incomplete: {unfinished}.")
    if busy:
        sentences.append(f"Timings may be unreliable: {busy}.")
    return " ".join(sentences)
