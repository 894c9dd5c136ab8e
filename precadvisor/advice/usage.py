"""The few lines of code that matter, in a framework that the user has."""

import textwrap
from collections.abc import Sequence
from dataclasses import fields

from precadvisor.advice.case import Case
from precadvisor.core.setting import Setting
from precadvisor.libraries import libraries_for
from precadvisor.workloads.network import Network

_WIDTH = 96
_FOR_A_HELD_MODEL = """\
model = advice.apply(model)  # Your pipeline, SentenceTransformer or transformers model.
# To ship it, save it with advice.save("fast") or --save fast, and then:
model = precadvisor.load("fast", into=model)"""
# By family, the arrays in those lines that a cast to FP16 can ruin.
_CHECKED_ARRAYS = {"gemm": "a, b, c", "elementwise": "a, b, c", "conv2d": "x, w, y", "attention": "v, y"}


def usage(case: Case, setting: Setting) -> str | None:
    """Return the few lines of code that run a setting, or None if there are none."""
    language = case.question.language
    if language == "python" and isinstance(case.workload, Network) and case.workload.model.held:
        return _FOR_A_HELD_MODEL
    if language not in case.runners[setting.library].languages:
        language = "python"
    if language == "python":
        lines = _in_python(case, setting) or _recommend_call(case)
    else:
        lines = case.runners[setting.library].usage(setting, language)
    # A long line is a call, which can go on in the next.
    return "\n".join(part for line in lines for part in _wrap_code(line)) or None


def _in_python(case: Case, setting: Setting) -> Sequence[str]:
    """Return the Python lines that run the setting in its library, or in a framework that calls it.

    Return nothing if there are none, or if the caller's arrays would need casting to another type and back.
    """
    if case.timed_as(setting).cast_from:
        return ()
    for own in (setting, *_through_frameworks(case, setting)):
        if lines := case.runners[own.library].usage(own, "python"):
            if setting.precision == "fp16" and (names := _CHECKED_ARRAYS.get(case.workload.family)):
                return (
                    *lines,
                    f"assert all(6.1e-5 < abs(each).max() <= 65504 for each in ({names}))  # fp16's range",
                )
            return lines
    return ()


def _wrap_code(line: str) -> list[str]:
    """Wrap a long line of code, breaking only after commas."""
    pieces = line.replace(" ", "\0").replace(",\0", ", ")
    return [
        part.replace("\0", " ")
        for part in textwrap.wrap(
            pieces, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
    ]


def _through_frameworks(case: Case, setting: Setting) -> list[Setting]:
    """Return the same setting in each framework that calls this library, the most popular first."""
    names = [library.name for library in reversed(libraries_for(case.workload, case.device.kind))]
    same = [setting._replace(library=name) for name in names if case.installed(name) is not False]
    return [own for own in same if case.runners.offer(own) and case.runners.wrapped(own) == setting]


def _recommend_call(case: Case) -> list[str]:
    """Return a line that calls `recommend(...).function()` for this operation, or nothing for a model."""
    work, question = case.workload, case.question
    if work.is_model:
        return []
    given = {f.name: getattr(work, f.name) for f in fields(work) if getattr(work, f.name) != f.default}
    limits = {
        "device": None if case.on_accelerator else "cpu",  # By default, a machine with a GPU would use that.
        "dtype": None if question.sample else question.dtype,
        "libraries": list(question.libraries),
        "precisions": list(question.precisions),
        "tolerance": question.given_tolerance,
        "max_abs": question.max_abs,
        "data_on": "host" if case.on_accelerator and question.data_on == "host" else None,
    }
    keywords = [f"{name}={value!r}" for name, value in (given | limits).items() if value]
    if question.sample:
        keywords.append("sample=x")
    arguments = ", ".join([repr(work.name), *keywords])
    return [f"{work.family} = precadvisor.recommend({arguments}).function()".replace("'", '"')]
