"""What a torch module and an ONNX file share: each part is one step, with a name."""

import math
from collections.abc import Mapping, Sequence

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.results import Step
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.ranges import ValueRange
from precadvisor.tuning.report import StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import PrecisionMix, Tunable
from precadvisor.workloads.question import Question, parse_workload
from precadvisor.workloads.sample import read_sample


def race_question(
    request: TuningRequest, model: object, calls: Sequence[SampleCall], *, convolutional: bool
) -> Question:
    """Return the request to benchmark a model on the sample `calls` in each runtime, such as ONNX Runtime.

    Raise `BadInput` unless every argument is an array, and all are given by name or all by position.
    """
    if any(call.args and call.kwargs for call in calls):
        raise BadInput("the race takes arguments by name or by position, but not both")
    first, *others = (read_sample(call.kwargs or call.args, free_form=True) for call in calls)
    work = parse_workload("cnn" if convolutional else "transformer", {"model": model}, first)
    return Question(
        work,
        device=request.device.id,
        libraries=request.libraries,
        precisions=request.precisions,
        given_tolerance=request.tolerance,
        sample=first,
        banned=request.banned,
        metric=request.metric,
        more_samples=tuple(others),
    )


class TunableModel(Tunable):
    """A model whose parts are its named steps."""

    names: Sequence[str]  # In running order.
    texts: Sequence[str]  # The kind of each.
    ranges: Sequence[ValueRange]

    @property
    def most_trials(self) -> int:  # type: ignore[override]
        """The most precision assignments that one search may try. It grows with log2 of the layer count."""
        return 4 * len(self.names).bit_length() + 4

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Score how likely each layer is to need more precision: by error growth, or in INT8 by outliers."""
        if precision == "int8":  # Activations get one scale, so a few large ones cost the rest their digits.
            return {part: -s.urgency(precision)[1] for part, s in symptoms.items()}
        return {part: math.inf if s.out_of_range(precision) else s.growth for part, s in symptoms.items()}

    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-layer precisions as a `Setting`: the lowest, with the wider layers as overrides."""
        lowest = min(set(mix), key=lambda precision: (PRECISIONS[precision].bits, -mix.count(precision)))
        parts = self.lowerable(lowest) if len(set(mix)) > 1 else ()
        return Setting(
            self.library, lowest, (), tuple((self.names[p], mix[p]) for p in parts if mix[p] != lowest)
        )

    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return a report row for each layer, in running order: its precision in `mix`, range and problem."""
        return tuple(
            StepDetail(
                Step(name=name, precision=mix[p], max_abs=value_range.largest, problem=problems.get(p)),
                printable(text),
                value_range,
            )
            for p, (name, text, value_range) in enumerate(
                zip(self.names, self.texts, self.ranges, strict=True)
            )
        )
