"""What a torch module and an ONNX file share: each part is one step, with a name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.results import Step
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.job import Job, Row, ValueRange
from precadvisor.tuning.samples import Call
from precadvisor.tuning.subject import Plan, Subject
from precadvisor.workloads.question import Question, parse_workload
from precadvisor.workloads.sample import read_sample


def question_of(job: Job, model: Any, calls: Sequence[Call], *, convolutional: bool) -> Question:
    """For the race of runtimes. Raises `BadInput` unless every argument is an array."""
    if any(call.args and call.kwargs for call in calls):
        raise BadInput("the race takes arguments by name or by position, but not both")
    first, *others = (read_sample(call.kwargs or call.args, free_form=True) for call in calls)
    work = parse_workload("cnn" if convolutional else "transformer", {"model": model}, first)
    question = Question(work, job.device.id, job.libraries, job.precisions, job.tolerance, sample=first)
    return question._replace(banned=job.banned, metric=job.metric, more_samples=tuple(others))


class ModelSubject(Subject):
    names: Sequence[str]  # In running order.
    texts: Sequence[str]
    spreads: Sequence[ValueRange]

    @property
    def most_trials(self) -> int:  # type: ignore[override]
        return 4 * len(self.names).bit_length() + 4

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        if precision == "int8":  # Activations get one scale, so a few large ones cost the rest their digits.
            return {part: -s.urgency(precision)[1] for part, s in symptoms.items()}
        return {part: math.inf if s.out_of_range(precision) else s.growth for part, s in symptoms.items()}

    def setting(self, plan: Plan) -> Setting:
        lowest = min(set(plan), key=lambda precision: (PRECISIONS[precision].bits, -plan.count(precision)))
        parts = self.lowerable(lowest) if len(set(plan)) > 1 else ()
        return Setting(
            self.library, lowest, (), tuple((self.names[p], plan[p]) for p in parts if plan[p] != lowest)
        )

    def rows(self, plan: Plan, problems: Mapping[int, str]) -> tuple[Row, ...]:
        return tuple(
            Row(
                Step(name=name, precision=plan[p], max_abs=spread.largest, problem=problems.get(p)),
                printable(text),
                spread,
            )
            for p, (name, text, spread) in enumerate(zip(self.names, self.texts, self.spreads, strict=True))
        )
