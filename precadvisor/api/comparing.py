"""Compares one workload on several devices."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import GUESS, contenders, is_guess
from precadvisor.advice.elsewhere import distinct_devices
from precadvisor.api.advising import advise_elsewhere, adviser, find_target
from precadvisor.api.question import parse_question
from precadvisor.api.remote import is_url
from precadvisor.api.remote.fleet import ask_fleet
from precadvisor.backends import is_local_device
from precadvisor.core.errors import BadInput
from precadvisor.core.plain import Document
from precadvisor.core.precisions import PRECISIONS, TIE, accuracy_rank
from precadvisor.core.results import Finding, find_candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.trials.worker.pool import Progress
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.question import Question

_CHOOSE_PER_DEVICE = "Choose at start-up, on each device."


class CommonSetting(NamedTuple):
    """A setting as three strings, which callers may unpack."""

    library: str
    precision: str
    variant: str | None = None

    def __str__(self) -> str:
        """Return the setting as answers print it, such as "torch fp16"."""
        return str(Setting.parse(*self))


@dataclass(frozen=True)
class Comparison(Document):
    """The answers to one question on several devices."""

    advice: tuple[Advice, ...]
    common: CommonSetting | None  # What to ship if one setting has to serve every device.
    findings: tuple[Finding, ...]
    urls: tuple[tuple[str, ...], ...] = ()  # For each answer, the equal daemons that it stands for.


def compare(
    workload: str | None = None, *, devices: Iterable[str | os.PathLike[str]], **question: Any
) -> Comparison:
    """Find the best setting for each device, and the best one common to all.

    The other keywords are those of `recommend`.
    """
    listed = [devices] if isinstance(devices, str | os.PathLike) else devices
    names = [str(device).strip() for device in listed]
    return compare_devices(parse_comparison(names, workload, **question), names)


def parse_comparison(devices: Iterable[str], workload: object = None, **question: Any) -> Question:
    """Validate the arguments of `compare`, and return them as a `Question`.

    The weights in a model's folder are loaded only if one of `devices` is on this machine.
    """
    is_here = any(is_local_device(FIELDS["device"].parse(device)) for device in devices)
    return parse_question(workload, loads_weights=is_here, **question)


def compare_devices(
    question: Question, devices: Sequence[str], progress: Progress | None = None
) -> Comparison:
    """Answer a question for each device, profile or daemon URL, and compare the answers."""
    if not devices:
        raise BadInput("name the devices to compare, such as --device 'RTX 3060' --device 'Jetson Orin Nano'")
    # Every name is checked before anything is measured.
    urls, others = list(filter(is_url, devices)), [text for text in devices if not is_url(text)]
    targets = {text: find_target(text) for text in others if not is_local_device(text)}
    groups, remarks = ask_fleet(question, urls)
    answers = []
    with adviser(question, progress) as ask:
        for text in others:
            if target := targets.get(text):
                answers += [
                    advise_elsewhere(question, target, d) for d in distinct_devices(target.profile, question)
                ]
            else:
                answers.append(ask(question._replace(device=text)))
    sources = (*(() for _ in answers), *(group.urls for group in groups))
    answers += [group.advice for group in groups]
    if not answers:
        return Comparison((), None, tuple(remarks))
    comparison = _compare_answers(question, answers)
    return replace(comparison, urls=sources, findings=(*remarks, *comparison.findings))


def _compare_answers(question: Question, answers: Sequence[Advice]) -> Comparison:
    """Build the `Comparison` of one answer per device, and choose a single setting to use on all of them.

    That is the setting whose worst slowdown, against each device's own best, is least.
    """
    slowdowns = [_slowdowns(question, advice) for advice in answers]
    worst = {
        s: max(each[s] for each in slowdowns) for s in slowdowns[0] if all(s in each for each in slowdowns)
    }
    close = [setting for setting, slowdown in worst.items() if slowdown <= TIE * min(worst.values())]
    common = min(close, key=lambda setting: (accuracy_rank(setting.precision), worst[setting]), default=None)
    findings = list(dict.fromkeys(_reversals(answers)))
    if common is None:
        message = "No one setting works on all of these devices."
        findings.append(Finding("no-common-setting", "warning", message, _CHOOSE_PER_DEVICE))
    elif worst[common] > TIE:
        loser = max(zip(answers, slowdowns, strict=True), key=lambda pair: pair[1][common])[0]
        cost = f"{loser.device.name} takes {worst[common]:.1f}× as long as with its own best"
        findings.append(
            Finding("common-setting-cost", "info", f"With {common} everywhere, {cost}.", _CHOOSE_PER_DEVICE)
        )
    named = common and CommonSetting(common.library, common.precision, common.variant)
    return Comparison(tuple(answers), named, tuple(findings))


def _slowdowns(question: Question, advice: Advice) -> dict[Setting, float]:
    """Return each usable setting's time divided by that of the device's own pick."""
    best = advice.best
    if not (best and best.seconds):
        return {}
    # A daemon of a later release may know precisions that this one cannot rank.
    known = [candidate for candidate in advice.candidates if candidate.precision in PRECISIONS]
    usable = [c for c in contenders(question, known) if c.installed is not False or not best.installed]
    usable = [c for c in (*usable, best) if not is_guess(c) or c.library == best.library]
    return {setting_of(candidate): (candidate.seconds or 0) / best.seconds for candidate in usable}


def _reversals(answers: Sequence[Advice]) -> Iterator[Finding]:
    """Yield a warning wherever one device's best setting fails, is slower or gains nothing on another."""
    for winner in answers:
        if winner.best is None:
            continue
        setting = setting_of(winner.best)
        for other in answers:
            there = find_candidate(other.candidates, setting)
            if there is None:  # A variant may exist on only some devices.
                there = find_candidate(other.candidates, setting._replace(options=()))
            if other is winner or there is None or there == other.best:
                continue
            if there.status != "ok":
                outcome = f"is {there.status}" if there.status != "failed" else "failed"
            elif there.speedup and there.speedup < 1 / TIE:
                outcome = f"takes {1 / there.speedup:.1f}× as long as the default ({there.evidence})"
            elif there.speedup and there.speedup < TIE < (winner.best.speedup or 0):
                outcome = f"gains nothing ({there.evidence})"
            else:
                continue
            reasons = next((f" {finding.message}" for finding in there.findings if finding.rule != GUESS), "")
            message = (
                f"{setting} wins on {winner.device.name}, but on {other.device.name} it {outcome}.{reasons}"
            )
            yield Finding("wins-here-loses-there", "warning", message)
