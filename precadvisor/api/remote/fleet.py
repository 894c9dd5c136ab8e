"""Puts one question to many daemons, and gives one answer for each group of equal machines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.api.remote import DaemonUnavailable
from precadvisor.api.remote.connecting import connect
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding, find_candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_seconds
from precadvisor.workloads.question import Question

_MOST_AT_ONCE = 128
_SLOW_RATIO = 1.25


class Group(NamedTuple):
    """Machines with the same device and libraries, and the advice that stands for them."""

    urls: tuple[str, ...]
    advice: Advice  # That of its median machine.


def ask_fleet(question: Question, urls: Sequence[str]) -> tuple[list[Group], list[Finding]]:
    """Send the question to the daemons at `urls` concurrently, and return (groups, warnings).

    Each group is machines with the same device and libraries, with one advice for all. The warnings are about
    machines that are slow, are unreachable or report a problem.
    """
    from concurrent.futures import ThreadPoolExecutor

    daemons = list({daemon.url: daemon for daemon in map(connect, urls)}.values())
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        replies = [pool.submit(daemon.advise, question._replace(device="auto")) for daemon in daemons]
    answers: dict[str, Advice] = {}
    findings = []
    for daemon, reply in zip(daemons, replies, strict=True):
        try:
            answers[daemon.url] = reply.result()
        except DaemonUnavailable as error:
            findings.append(Finding("machine-unreachable", "warning", f"{error}."))
        except BadInput as error:
            if all(isinstance(other.exception(), BadInput) for other in replies):
                raise
            findings.append(Finding("machine-refused", "warning", f"{error}."))
        findings += [
            Finding(finding.rule, finding.severity, f"{daemon.url}: {finding.message}", finding.fix)
            for finding in daemon.findings
            if finding.severity != "info"
        ]
    groups, slow = group_machines(answers)
    return groups, [*slow, *findings]


def group_machines(answers: dict[str, Advice]) -> tuple[list[Group], list[Finding]]:
    """Group the answers, given by URL, by device and libraries. Also warn about slow machines."""
    alike: dict[object, dict[str, Advice]] = {}
    for url, advice in answers.items():
        device = advice.device
        size = getattr(device, "sm_count", None), getattr(device, "threads", None)
        libraries = frozenset(candidate.library for candidate in advice.candidates if candidate.installed)
        alike.setdefault((device.name, size, libraries), {})[url] = advice
    groups: list[Group] = []
    findings: list[Finding] = []
    for members in alike.values():
        typical = _median_answer(list(members.values()))
        groups.append(Group(tuple(members), typical))
        findings += _slow_machines(members, typical)
    return groups, findings


def _median_answer(answers: list[Advice]) -> Advice:
    """Return the answer with the median time, preferring measured answers, and the faster of two."""
    measured = [advice for advice in answers if advice.best and advice.best.evidence == "measured"]
    ranked = sorted(measured or answers, key=lambda advice: (advice.best and advice.best.seconds) or 0)
    return ranked[(len(ranked) - 1) // 2]


def _slow_machines(members: dict[str, Advice], typical: Advice) -> Iterator[Finding]:
    """Yield a warning for each machine that is much slower than its group's typical answer."""
    if typical.best is None:
        return
    setting = setting_of(typical.best)
    usual = _measured_seconds(typical, setting)
    for url, advice in members.items():
        seconds = _measured_seconds(advice, setting)
        if usual and seconds and seconds > _SLOW_RATIO * usual:
            message = (
                f"{url} takes {format_seconds(seconds)} with {setting}, {seconds / usual:.1f}× as long as "
                f"the median {typical.device.name}."
            )
            yield Finding("machine-slow", "warning", message, "Its status page shows clocks and throttling.")


def _measured_seconds(advice: Advice, setting: Setting) -> float | None:
    """Return the setting's time in the advice, or None unless it was measured."""
    found = find_candidate(advice.candidates, setting)
    return found.seconds if found and found.evidence == "measured" else None
