"""Selects and orders the findings that an answer shows, without repeats."""

from collections.abc import Sequence
from typing import NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import GUESS, NEEDED, is_needed
from precadvisor.advice.rules.memory_sizes import MEMORY_DECIDES
from precadvisor.core.results import Candidate, Finding, setting_of

_NO_DRIVER, _OVERFLOW_LAYER = "no-gpu-driver", "overflow-layer"
# The table says these in its last column.
_IN_THE_TABLE = ("near-tie", "tolerance", GUESS, "refuted-by-trial")
# If the question was misread, nothing else matters.
_MISREADINGS = ("channels-last-sample", "image-as-weights")
# Assumptions that decide an answer. They stay on the first screen, whatever else has to go.
_ASSUMPTIONS = (
    MEMORY_DECIDES,
    "shared-memory-limit",
    "several-gpus",
    "model-assumed",
    "size-unsure",
    "device-family",
    "device-share",
    "capability-unknown",
)
# These decide an answer only as warnings: a name that was corrected, a GPU that was not read, a waived error.
_ASSUMPTIONS_AS_WARNINGS = ("device-assumed", "device-skipped", NEEDED)
# What was left out of a race comes first among the remarks.
_NOT_TRIED = ("more-to-try", "runtime-left-out", "int8-not-tried")
# True, but seldom what decides an answer.
_BACKGROUND = (
    "memory-assumed",
    "only-unpacked",
    "published-quality",
    "gguf-needed",
    "banned",
    "cold-call",
    "fft-float16-promoted",
    "filter-shortcuts",
    "tensorrt-portability",
)


class Reason(NamedTuple):
    """A finding as one bullet point of an answer."""

    text: str
    warning: bool
    essential: bool = False  # It is never left out to save room.

    def __str__(self) -> str:
        """Return the text, with "Warning:" in front if it is a warning."""
        return f"Warning: {self.text}" if self.warning else self.text


def reason_of(finding: Finding, about: str = "") -> Reason:
    """Turn a finding into a bullet point. `about` names the candidates that it concerns, if any."""
    text = f"{finding.message} {finding.fix or ''}".strip()
    if about:
        return Reason(f"{about}: {text}", warning=False)
    return Reason(text, finding.severity != "info", _is_essential(finding))


def _is_essential(finding: Finding) -> bool:
    """Return whether a finding, such as a guessed memory size, must be shown even in the short output."""
    if finding.rule in _ASSUMPTIONS_AS_WARNINGS:
        return finding.severity != "info"
    return finding.rule in (*_MISREADINGS, *_ASSUMPTIONS)


def never_ran(advice: Advice) -> bool:
    """Return whether there is no answer because every trial failed."""
    tried = [candidate for candidate in advice.candidates if candidate.evidence != "estimated"]
    return advice.best is None and bool(tried) and all(candidate.status == "failed" for candidate in tried)


def every_reason(advice: Advice) -> list[Reason]:
    """Return every finding as a bullet point, for --explain.

    Of the candidates' "info" findings, only those of the recommended one are included.
    """
    present = [c for c in advice.candidates if c.installed is not False] or list(advice.candidates)
    return [
        *map(reason_of, _general_findings(advice)),
        *_candidate_reasons(advice, present, present, ()).values(),
    ]


def main_reasons(advice: Advice, shown: Sequence[Candidate]) -> list[Reason]:
    """Return the bullet points that explain the advice, the most important first.

    The order is assumptions, warnings, why a faster or expected candidate lost, and then other remarks.
    `shown` are the candidates in the printed table.
    """
    best, everyone = advice.best, advice.candidates
    general = [finding for finding in _general_findings(advice) if finding.rule not in _IN_THE_TABLE]
    own = [finding for finding in best.findings if finding.rule not in _IN_THE_TABLE] if best else []
    warnings = [
        finding for finding in (*general, *own) if finding.severity != "info" or _is_essential(finding)
    ]
    warnings.sort(key=lambda finding: (finding.rule not in _MISREADINGS, not _is_essential(finding)))
    warnings += [finding for finding in general if finding.rule == "gpu-without-driver"]
    said = " ".join(finding.message for finding in warnings)
    remarks = sorted(
        (f for f in (*general, *own) if f.message not in said), key=lambda f: f.rule in _BACKGROUND
    )
    losers = [candidate for candidate in everyone if candidate.installed is not False]
    skipped: Sequence[str] = ("not-offered", *_IN_THE_TABLE)
    timed = any(candidate.seconds for candidate in everyone)
    if best:
        no_half = not any(c.precision == "fp16" and c.seconds for c in losers if c.library == best.library)
        faster = [c for c in shown if c.status != "ok" and (c.seconds or 0) < (best.seconds or 0)]
        lost = [c for c in losers if c.status == "failed" or (no_half and c.precision == "fp16")]
        lost += [c for c in losers if any(finding.rule == _OVERFLOW_LAYER for finding in c.findings)]
        losers = [c for c in (*faster, *lost) if c.status != "ok"]
        if is_needed(best):  # The headline says why nothing wider will do.
            skipped = (*skipped, "memory", "comes-quantised", "requantised")
    elif never_ran(advice):  # Nothing but the failure matters, and the headline has already told it.
        warnings = [finding for finding in warnings if finding.rule != "model-not-tried"]
        losers = [candidate for candidate in everyone if candidate.status == "failed"]
        skipped = [f.rule for candidate in losers for f in candidate.findings if f.rule != "trial-failed"]
    elif not timed and any(f.rule == "memory" for candidate in everyone for f in candidate.findings):
        # Nothing fits, so it does not matter what else the device lacks.
        skipped = [f.rule for candidate in everyone for f in candidate.findings if f.rule != "memory"]
    elif any(f.rule != "not-offered" for candidate in losers or everyone for f in candidate.findings):
        losers, skipped = losers or list(everyone), ("not-offered", GUESS)
    else:
        losers, skipped = list(everyone), ()
    by_rule: dict[str, Reason] = {}
    for finding, reason in _candidate_reasons(advice, losers, everyone, skipped).items():
        if finding.message not in said and f"model-{finding.rule}" not in (f.rule for f in warnings):
            by_rule.setdefault(finding.rule, reason)
    causes = [by_rule[rule] for rule in sorted(by_rule, key=lambda rule: rule != _OVERFLOW_LAYER)]
    remarks.sort(key=lambda finding: finding.rule not in _NOT_TRIED)
    later = [*map(reason_of, remarks), *causes[1:]] if best else causes[1:]
    return [*map(reason_of, warnings), *causes[:1], *later]


def _general_findings(advice: Advice) -> list[Finding]:
    """Return `advice.findings`, less the "no GPU driver" one unless a named library needs another device."""
    wants_gpu = any(finding.rule == "wrong-device" for finding in advice.findings)
    return [finding for finding in advice.findings if finding.rule != _NO_DRIVER or wants_gpu]


def _candidate_reasons(
    advice: Advice, candidates: Sequence[Candidate], everyone: Sequence[Candidate], skipped: Sequence[str]
) -> dict[Finding, Reason]:
    """Return a bullet point for each distinct finding of the candidates, naming those that it concerns.

    Findings of the rules in `skipped` are left out. `everyone` is all candidates, which lets names be
    shortened.
    """
    concerned: dict[Finding, list[Candidate]] = {}
    for candidate in candidates:
        for finding in candidate.findings:
            if finding.rule == "not-offered":
                finding = Finding(finding.rule, "error", "not offered for this work.")
            if finding.rule not in skipped and (finding.severity != "info" or candidate == advice.best):
                concerned.setdefault(finding, []).append(candidate)
    return {finding: reason_of(finding, _name_group(group, everyone)) for finding, group in concerned.items()}


def _name_group(group: Sequence[Candidate], everyone: Sequence[Candidate]) -> str:
    """Name a group of candidates briefly: by precision alone if it covers every library."""
    names = []
    for candidate in group:
        alike = [c for c in everyone if c.precision == candidate.precision]
        if all(c in group for c in alike):
            names.append(candidate.precision)
        elif all(c in group for c in alike if c.library == candidate.library):
            names.append(f"{candidate.library} {candidate.precision}")
        else:
            names.append(str(setting_of(candidate)))
    return ", ".join(dict.fromkeys(names))
