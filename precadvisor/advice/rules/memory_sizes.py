"""Rules that say what another amount of memory would allow.

They answer the question again, with all the other rules. So this module is imported by the headline, which
needs it, and not by the rule engine, which it needs.
"""

from dataclasses import replace
from itertools import groupby
from typing import cast

from precadvisor.advice.assess import assess
from precadvisor.advice.case import Case
from precadvisor.advice.choose import choose
from precadvisor.advice.rules.registry import answer_rule
from precadvisor.catalog.facts.other_gpus import shared_memory_limit, usable_memory
from precadvisor.core.devices import Device, Gpu
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.units import format_bytes, join_words
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict

MEMORY_DECIDES = "other-memory-sizes"


def _pick_on(case: Case, device: Device) -> str | None:
    """Name the precision that would be recommended on `device`, the same GPU with another memory size."""
    other = replace(case, device=device)
    return _name_pick(other, choose(other, [assess(other, setting) for setting in other.settings()]))


def _name_pick(case: Case, pick: Candidate | None) -> str | None:
    """Name a candidate by its precision or GGUF quantisation, with "in parts" if the batch must be split."""
    if pick is None:
        return None
    scheme = case.fit and case.fit.network.scheme_of(setting_of(pick))
    name = scheme.name if scheme and scheme.form == "gguf" else pick.precision
    return f"{name} in parts" if any(f.rule == "memory" for f in pick.findings) else name


def _memory_may_decide(case: Case) -> bool:
    """Return whether the work is large enough for the memory size to change the answer."""
    least = min(case.device.memory_sizes_bytes, default=case.device.memory_bytes)
    return bool(least and (case.fit or case.workload.memory("fp64") > least / 2))


@answer_rule(MEMORY_DECIDES, source=OUR_METHOD)
def other_memory_sizes(case: Case, outcome: Outcome) -> Verdict | None:
    """A name such as "Apple M2" or "RTX 4060 Ti" is sold with several sizes of memory. The answer is for one
    of them, and says what the others allow wherever the size can decide the pick or a model's context."""
    device = case.device
    if not (device.memory_sizes_bytes and _memory_may_decide(case)):
        return None
    others = [size for size in device.memory_sizes_bytes if size != device.memory_bytes]
    picks = {size: _pick_on(case, replace(device, memory_bytes=size)) for size in others}
    same = set(picks.values()) <= {_name_pick(case, outcome.best)}
    if same and not case.fit:
        return None
    example = max(device.memory_sizes_bytes) / 2**30
    fix = f'Add your size to the name, such as "{example:g}GB".'
    if not others:
        return Verdict("The memory size is taken from a similar product.", fix=fix)
    allowed = [
        f"{join_words((f'{size / 2**30:g}' for size in sizes), 'or')} GiB "
        + ("is too little" if pick is None else f"allows {pick}")
        for pick, sizes in groupby(picks, key=picks.__getitem__)
    ]
    return Verdict(f"Of its other sizes, {join_words(allowed)}.", "info" if same else "warning", fix=fix)


@answer_rule("shared-memory-limit", source="the sources in database/other_architectures.toml")
def shared_limit(case: Case, outcome: Outcome) -> Verdict | None:
    """By default, macOS lets the GPU use two thirds of up to 32 GiB and three quarters of more, and Linux
    lets an AMD APU use half of the RAM. The answer keeps to that limit, and says what a higher one allows."""
    device, limit = case.device, shared_memory_limit(case.device)
    if not (limit and device.memory_bytes and _memory_may_decide(case)):
        return None
    # One byte less than all of it, so that the system still keeps what it needs.
    raised = _pick_on(case, replace(cast(Gpu, device), usable_memory_bytes=device.memory_bytes - 1))
    if raised in (None, _name_pick(case, outcome.best)):
        return None
    usable = format_bytes(usable_memory(device) or 0)
    return Verdict(
        f"By default {limit.who} gives the GPU only {usable}; more allows {raised}.", fix=limit.fix
    )
