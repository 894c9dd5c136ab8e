"""Says what crept into a run: promotion, TF32, emulated 16-bit work, and NaN."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from precadvisor.core.devices import Device, has_fast
from precadvisor.core.precisions import HALVES
from precadvisor.core.results import Finding
from precadvisor.scripts.profile import IN_CHILDREN, Profile, place_of
from precadvisor.scripts.record import PROMOTION, TF32, Line

_MOST_OF_A_KIND, _LEAST_SHARE, _LARGE_SHARE = 3, 0.01, 0.1


@dataclass(frozen=True, eq=False, repr=False)
class LineFinding(Finding):
    """A finding about a script, with the line that it is about."""

    file: str | None = None
    line: int | None = None


def findings_of(profile: Profile, device_at: Callable[[str], Device | None]) -> Iterator[LineFinding]:
    """Yield warnings about a script's run, such as NaN or promotion to FP64, the most serious first.

    `device_at` returns the device for an id such as "cuda:0".
    """
    yield from _not_finite(profile)
    yield from _promotions(profile)
    yield from _tf32(profile, device_at)
    yield from _emulated(profile, device_at)
    if (share := profile.share_of(IN_CHILDREN)) > _LARGE_SHARE:
        message = f"{share:.0%} of the time is in child processes, which are not followed."
        yield LineFinding("child-processes", "warning", message, "Run the work in one process to get advice.")


def _at(line: Line, rule: str, message: str, fix: str | None) -> LineFinding:
    """Return a warning about a line."""
    return LineFinding(rule, "warning", f"{place_of(line)}: {message}", fix, *line)


def _notes(profile: Profile, rule: str) -> list[tuple[Line, tuple[str, ...]]]:
    """Return the lines flagged under a rule such as "promotion", in the order in which they were seen.

    Each comes with the names of the variables or the operation that its warning should mention.
    """
    return [(line, named) for (each, line), named in profile.record.notes.items() if each == rule]


def _not_finite(profile: Profile) -> Iterator[LineFinding]:
    """Yield the first line that gave NaN, and the first that gave an infinity."""
    for kind, (line, variable, source) in profile.record.not_finite.items():
        where = f", in `{variable}`" if variable and " " not in variable else ""
        message = f"This is the first line that was seen to make {kind}{where}."
        if source:
            message = f"This is the first line that was seen to meet {kind}: `{source}` held it already."
        yield _at(line, "not-finite", message, None)


def _promotions(profile: Profile) -> Iterator[LineFinding]:
    """Yield a warning for each of the first lines that implicitly promoted lower-precision arrays to FP64."""
    for line, (victim, cause) in _notes(profile, PROMOTION)[:_MOST_OF_A_KIND]:
        if not cause:
            yield _at(line, PROMOTION, f"`{victim}` is narrower, but the result is FP64.", None)
            continue
        origin = _assignment_of(profile, line, cause)
        source = f" from line {origin}" if origin else ""
        message = f"`{cause}`{source} promotes the work on `{victim}` to FP64."
        yield _at(
            line, PROMOTION, message, f"Give it the type of `{victim}`, or make a constant a Python float."
        )


def _assignment_of(profile: Profile, line: Line, variable: str) -> int | None:
    """Return the line that assigns a variable in a file, if only one does."""
    statements = profile.files[line[0]].by_node.values()
    found = [x.first for x in statements if isinstance(x.node, ast.Assign) and variable in x.writes]
    return found[0] if len(found) == 1 else None


def _tf32(profile: Profile, device_at: Callable[[str], Device | None]) -> Iterator[LineFinding]:
    """Yield the lines that ran FP32 arrays in TF32. If the device has no TF32, record them as FP32."""
    types = profile.record.types
    lines: list[tuple[Line, str]] = []
    for line, (verb,) in _notes(profile, TF32):
        if not ((device := device_at(types[line].place)) and "tf32" in device.tensor_precisions):
            types[line] = types[line]._replace(precision="fp32")
        elif not any(line in stack[:-1] and stack[-1] in dict(lines) for stack in profile.computing):
            lines.append((line, verb))
    for line, verb in lines[:_MOST_OF_A_KIND]:
        message = f"`{verb}` runs in TF32, with three digits, although its arrays are FP32."
        yield _at(line, TF32, message, types[line].adapter.tf32_switch)


def _emulated(profile: Profile, device_at: Callable[[str], Device | None]) -> Iterator[LineFinding]:
    """Yield the slowest lines whose 16-bit arithmetic the library or the device does not have."""
    found = 0
    for line, seconds in profile.own_seconds.most_common():
        types = profile.record.types.get(line)
        if not (types and types.precision in HALVES) or seconds < _LEAST_SHARE * profile.total:
            continue
        if not types.adapter.computes_in_half:
            who = "NumPy"
        elif (device := device_at(types.place)) and has_fast(device, types.precision) is False:
            who = f"the {device.name}"
        else:
            continue
        message = f"This works in {types.precision}, which {who} only emulates."
        yield _at(line, "emulated-half", message, "Store the data so if you must, and compute in FP32.")
        if (found := found + 1) == _MOST_OF_A_KIND:
            return
