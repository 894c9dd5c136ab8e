"""Compares what is handed over for a model with the user's own module or file."""

import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from precadvisor.advice.answer import Advice
from precadvisor.core.errors import NoAnswer
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.checked import Checked
from precadvisor.runners.checked_any_size import CheckedAnySize
from precadvisor.runners.onnx_runners import OnnxRunner
from precadvisor.runners.saved import arrays_in, call_with
from precadvisor.trials.masks import token_masks
from precadvisor.trials.metrics import Compared, error_of
from precadvisor.workloads.arguments import make_arguments
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

_FILE_RUNTIMES = ("onnxruntime", "openvino")  # Those that can run a file as it is, in order of preference.


class _Judge:
    """Measures the error of one call's result in the question's metric, as a trial would."""

    def __init__(self, question: Question, setting: Setting, accurate: Callable[..., Any], own: str) -> None:
        """Prepare to compare results computed in `setting` with those of `accurate`, the unconverted model.

        `own` is the precision that `accurate` computes in.
        """
        work, self._metric, self._accurate = question.workload, question.judged_by, accurate
        self._call, self._judged = threading.local(), _network(question).model.judged_outputs
        # A difference within the accurate version's own rounding says nothing against the fast one. Nor does
        # one changed row of a few, if the values are as close as the setting's precision makes them.
        self._harmless = 4 * work.expected_error(own)
        if self._metric == Metric("top1"):
            self._harmless = max(self._harmless, 2 * work.expected_error(setting.precision))

    def accurate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the unconverted model, and remember the call's padding masks for `error` to use."""
        named = {**args[0], **kwargs} if len(args) == 1 and isinstance(args[0], Mapping) else kwargs
        self._call.masks = token_masks(named.items())
        return self._accurate(*args, **kwargs)

    def error(self, result: object, reference: object) -> float:
        """Return the error of a result against the reference from this thread's last `accurate` call."""
        found, wanted = list(arrays_in(result))[: self._judged], list(arrays_in(reference))[: self._judged]
        if [x.shape for x in found] != [x.shape for x in wanted]:
            return math.inf
        floating = [index for index, x in enumerate(wanted) if x.dtype.kind == "f"]
        if not floating:  # Such as labels. The error is the share of them that differ.
            return max(
                (float(np.mean(a != b)) for a, b in zip(found, wanted, strict=True) if a.size), default=0
            )
        sample = Compared([wanted[i] for i in floating], [found[i] for i in floating], self._call.masks)
        if not sample.finite:
            return math.inf
        if (error_of(Metric(), [sample]) or 0) <= self._harmless:
            return 0
        return error_of(self._metric, [sample]) or 0


def _network(question: Question) -> Network:
    """Return the question's workload, which must be a whole model."""
    assert isinstance(question.workload, Network)
    return question.workload


def checked_module(question: Question, setting: Setting, fast: Any, *, check: bool) -> Any:
    """Wrap `fast`, the converted version of a torch module, as the callable that the user gets.

    With `check`, its results are occasionally compared with those of the user's own module.
    """
    from precadvisor.libraries.torch.module_function import ModuleFunction
    from precadvisor.libraries.torch.original import UsersModule

    function = ModuleFunction(fast)
    if check:
        original = UsersModule.of(_network(question).model)
        judge = _Judge(question, setting, original, original.precision)
        wrapper = CheckedAnySize if _network(question).model.held else Checked
        function.check(
            original, setting, question.tolerance, wrapper, accurate=judge.accurate, error=judge.error
        )
    return function


def require_same_outputs(
    question: Question, advice: Advice, setting: Setting, outputs: Sequence[Any]
) -> None:
    """Raise `NoAnswer` if a converted model's `outputs` for the sample are too far from the user's module's.

    The module is run again now. The limit is the tolerance, or a small multiple of the benchmarked error.
    """
    from precadvisor.libraries.torch.original import UsersModule

    work = _network(question)
    original = UsersModule.of(work.model)
    original.serve_as_reference(setting)
    judge = _Judge(question, setting, original, original.precision)
    try:
        reference = call_with(judge.accurate, make_arguments(work, question.sample))
    except Exception as failure:
        raise NoAnswer(f"{work.model.name} fails on its sample: {describe_exception(failure)}") from None
    # The trial's error may be a mean over several samples, of which this is the first.
    measured = (advice.best and advice.best.error) or 0
    margin = 2 if advice.metric == "l2" else 2 + len(question.more_samples)
    limit = max(question.tolerance, measured * margin)
    if not (error := judge.error(outputs, reference)) <= limit:
        raise NoAnswer(
            f"On the sample, {setting} has an error of {error:.2g} against {work.model.name} as it is now. "
            "If the module, or anything that it reads, has changed, ask again with refresh=True."
        )


def checked_file(question: Question, advice: Advice, setting: Setting, fast: Any) -> Any:
    """Wrap `fast`, a converted ONNX model, to occasionally check its results against the original file's.

    The original runs on the CPU. If `setting` is itself the reference, `fast` is returned as it is.
    """
    work = _network(question)
    own = LIBRARIES[setting.library].runner(work, advice.device)
    assert isinstance(own, OnnxRunner)
    if setting in own.references():
        return fast
    run, parameters = _plain_function(work, own), own.signature.parameters

    def plain(*args: Any, **named: Any) -> Any:
        """Run the unconverted ONNX file on arrays or tensors given by position, by name or in one dict."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            return plain(**args[0], **named)
        given = dict(zip((each.name for each in parameters), args, strict=False)) | named
        if len(args) > len(parameters) or given.keys() != {each.name for each in parameters}:
            raise TypeError(f"the model takes {', '.join(each.name for each in parameters)}")
        feeds = {
            x.name: np.asarray(next(arrays_in(given[x.name]), given[x.name]), x.dtype) for x in parameters
        }
        if not all(each.fits(feeds[each.name].shape) for each in parameters):
            raise ValueError(f"the model does not take shapes {[x.shape for x in feeds.values()]}")
        results = [_as_callers_type(result, next(iter(given.values()))) for result in run(feeds)]
        return results if len(results) > 1 else results[0]

    judge = _Judge(
        question, setting, plain, work.model.stored_in if work.model.stored_in != "int8" else "fp32"
    )
    name = f"{work.model.name} in {setting}"
    return Checked(fast, judge.accurate, question.tolerance, name=name, error=judge.error)


def _plain_function(work: Network, own: OnnxRunner) -> Callable[[dict[str, Any]], Sequence[Any]]:
    """Return a function that runs the unconverted ONNX file, in the best runtime that is installed."""
    for name in filter(find_spec, _FILE_RUNTIMES):
        runner = LIBRARIES[name].runner(work, own.device)
        assert isinstance(runner, OnnxRunner)
        return runner.plain_function()
    from onnx.reference import ReferenceEvaluator  # It is slow, but it comes with onnx.

    from precadvisor.artifacts.onnx_weights import load_with_weights

    evaluator = ReferenceEvaluator(load_with_weights(own.source))
    return lambda feeds: evaluator.run(None, feeds)


def _as_callers_type(result: Any, given: Any) -> Any:
    """Return the result as a tensor if the caller gave tensors, as a saved folder does."""
    if not hasattr(given, "detach"):
        return result
    tensor = sys.modules["torch"].as_tensor(result, device=given.device)
    return tensor.float() if tensor.is_floating_point() else tensor
