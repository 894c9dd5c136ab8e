"""Sets up a question about a device that is not on this machine."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from precadvisor.advice.case import Case
from precadvisor.backends import backend_of
from precadvisor.catalog.facts.records import Record
from precadvisor.core.devices import GPU_GROUP, Device, is_gpu_group, is_graphics_card
from precadvisor.core.errors import BadInput
from precadvisor.core.restore import restore
from precadvisor.core.results import Profile
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation, Trial
from precadvisor.estimates.roofline import fp32_rate
from precadvisor.libraries import LIBRARIES, libraries_for
from precadvisor.workloads.question import Question

_SPLITTER = "llama.cpp"  # The one library whose snippet spreads a model over all the GPUs.


def distinct_devices(profile: Profile, question: Question) -> list[Device]:
    """Return one of each of the profile's GPU models, or its CPU if it has no GPU that a library can use.

    For a language model that needs the memory of several GPUs, they are returned as one device.
    """
    if not profile.devices:
        raise BadInput("the profile holds no device")
    by_name: dict[str, Device] = {}
    usable = [device for device in profile.devices if device.kind in wanted_kinds(question)]
    if together := _gpus_together(usable, question):
        return [together]
    for device in [d for d in usable if backend_of(d).accelerator] or usable or profile.devices:
        by_name.setdefault(device.name, device)
    return list(by_name.values())


def _gpus_together(devices: Sequence[Device], question: Question) -> Device | None:
    """Join the graphics cards into one device, if a language model then fits in a higher precision.

    llama.cpp gives each card a share of the layers in proportion to its memory, and runs them in turn. So the
    memory adds up and the speed does not.
    """
    cards = [d for d in devices if is_graphics_card(d) and d.memory_bytes and d.bandwidth_bytes_per_second]
    cards = [card for card in cards if card.kind == cards[0].kind]  # A build serves one maker's GPUs.
    if len(cards) < 2 or _SPLITTER not in wanted_libraries(question):
        return None
    fits = [fit for card in cards if (fit := Case(question, card, {}, {}, (), elsewhere=True).fit)]
    if not fits:
        return None
    # Each card keeps its own reserve and buffers. Those of one are taken off the total later.
    sizes = [cards[0].memory_bytes or 0, *(fit.room_for_layers(_SPLITTER) for fit in fits[1:])]
    seconds = sum(n / (card.bandwidth_bytes_per_second or 1) for n, card in zip(sizes, cards, strict=True))
    counts = Counter(card.name for card in cards)
    together = replace(
        min(cards, key=fp32_rate),
        id=GPU_GROUP,
        name=" + ".join(name if count == 1 else f"{count} × {name}" for name, count in counts.items()),
        memory_bytes=sum(sizes),
        memory_sizes_bytes=(),
        bandwidth_bytes_per_second=sum(sizes) / seconds,
    )
    split = Case(question._replace(libraries=(_SPLITTER,)), together, {}, {}, (), elsewhere=True).fit
    on_one = fits[0].widest_bits(question.precisions)
    return together if split and (not on_one or split.widest_bits(question.precisions) > on_one) else None


def wanted_libraries(question: Question) -> list[str]:
    """Return the names of the libraries that the question allows and that can do the work."""
    allowed = set(question.libraries or LIBRARIES) - set(question.banned)
    return [library.name for library in libraries_for(question.workload) if library.name in allowed]


def wanted_kinds(question: Question) -> set[str]:
    """Return the kinds of device that the wanted libraries run on."""
    return {kind for name in wanted_libraries(question) for kind in LIBRARIES[name].kinds}


def _setting_of_saved_trial(trial: Mapping[str, Any]) -> Setting:
    """Read the setting of a trial in a saved profile."""
    setting = Setting.parse(trial["library"], trial["precision"], trial.get("variant"))
    return setting._replace(cast_from=trial.get("cast_from"))


def case_elsewhere(question: Question, profile: Profile, device: Device, records: Sequence[Record]) -> Case:
    """Gather what is needed to answer for another machine's device: its libraries and saved trials.

    Those trials did not use the user's sample, so with a sample their errors are dropped.
    """
    installations = {
        name: Installation(found["version"], None, tuple(found["kinds"])) if found else None
        for name, found in profile.libraries.items()
    }
    data_on = question.data_on if backend_of(device).accelerator else "device"
    conditions = {"device": device.id, "workload": question.workload.to_dict(), "data_on": data_on}
    trials = {
        _setting_of_saved_trial(plain): restore(Trial, plain)
        for plain in profile.trials
        if all(plain.get(name) == value for name, value in conditions.items())
    }
    if is_gpu_group(device):
        question = question._replace(libraries=(_SPLITTER,))
    if question.sample:
        trials = {setting: trial._replace(error=None, finite=True) for setting, trial in trials.items()}
    return Case(question, device, installations, trials, records, elsewhere=True)
