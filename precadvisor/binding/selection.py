"""Chooses the setting that an operation's function runs, for the arrays of one kind of call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from precadvisor.binding.operands import Operands
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FOUR_BIT, HALVES, WIDE, accuracy_rank, loses_accuracy, stored_as
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES, USUAL_LIBRARIES, Runners, libraries_for
from precadvisor.runners.matrix_options import is_channels_last, keeps_accuracy
from precadvisor.runners.operation import OperationRunner
from precadvisor.workloads.base import Workload
from precadvisor.workloads.fft import Fft

# The caller's own library wins within this share and these seconds: it needs no views, no lock and no second
# pool of threads.
_OWN_LIBRARY_MARGIN = 1.05, 1e-5
_OWN_LIBRARY_MARGIN_ON_HOST = 1.25, 3e-5  # There speeds drift, and waking a second pool takes longer.
_LEAST_BATCH_SHARE = 0.5  # Below this fraction of the timed batch, casts may cost more than they save.


class Choice(NamedTuple):
    """A setting, with its time."""

    setting: Setting
    seconds: float = 0  # At the batch that was asked about, or 0 if that is not known.


class Choices(NamedTuple):
    """The settings that meet the request for one type of arrays, the preferred one first."""

    tolerance: float
    ranked: Sequence[Choice]


class Selection:
    """Picks one of an answer's settings for each call, or else an installed library's plain call."""

    def __init__(self, workload: Workload, device: Device, by_type: Mapping[str, Choices]) -> None:
        self._workload, self._device, self.by_type = workload, device, by_type
        self._runners = Runners(workload, device, {})

    def fastest(self, given: Operands, *, check: bool) -> Choice:
        """Return the best-ranked library and precision for the arrays that `given` describes.

        Without run-time error checks (`check`), only those that are safe for values of any magnitude qualify.
        """
        dtype, batch = given.form.precision, given.workload.batch

        def suits(setting: Setting) -> bool:
            """Return whether a library and precision is worth any casts it needs, and has a safe range.

            Casts are ruled out by gradients or a small batch. Any range is accepted if results are checked.
            """
            runner = self._runners.operation(setting.library)
            widens = dtype in HALVES and setting.precision == "fp32"  # Where nothing takes 16 bits, it must.
            casts = stored_as(setting.precision) != dtype and not widens
            if casts and (given.needs_gradient or batch < _LEAST_BATCH_SHARE * self._workload.batch):
                return False
            return check or runner.is_range_safe(setting, dtype)

        return self._choose(given, suits)

    def accurate(self, given: Operands, fast: Setting) -> Choice:
        """Return the best library and precision that loses none of the digits or range of the arrays' dtype.

        On a CPU it prefers the library of `fast`, the lower-precision choice that it will be used to check.
        """

        def suits(setting: Setting) -> bool:
            """Return whether the setting is as accurate as the arrays' type."""
            return keeps_accuracy(setting, given.form.precision)

        if not self._runners[fast.library].on_accelerator:
            # After each check, another library's idle threads would spin and slow the fast one.
            with suppress(BadInput):
                return self._choose(given, lambda setting: suits(setting) and setting.library == fast.library)
        return self._choose(given, suits)

    def plain(self, given: Operands) -> Setting:
        """Return a library and precision with no options, preferring the arrays' own library and dtype."""
        runners = Runners(given.workload, self._device, {})
        return self._plain(
            given, lambda each: not each.options and _can_run(runners.operation(each.library), each, given)
        )

    def for_inverse(self, given: Operands) -> Choice:
        """Return the best library and precision for an inverse FFT of the arrays that `given` describes.

        It is as accurate as their dtype, and cannot overflow before it divides by the transform's length.
        """
        dtype = given.form.precision
        norm_is_forward = isinstance(self._workload, Fft) and self._workload.norm == "forward"

        def suits(setting: Setting) -> bool:
            """Return whether an inverse FFT in this setting keeps the arrays' accuracy without overflow."""
            divides = norm_is_forward or self._runners.operation(setting.library).applies_norm(setting)
            return not loses_accuracy(setting.precision, dtype) and (setting.precision != "fp16" or divides)

        return self._choose(given, suits)

    def _choose(self, given: Operands, suits: Callable[[Setting], bool]) -> Choice:
        """Return the best-ranked library and precision that can run on these arrays and that `suits` accepts.

        The arrays' own library wins a near tie. If no ranked one qualifies, an ordinary library call is used.
        """
        runners, choices = Runners(given.workload, self._device, {}), self.by_type.get(given.form.precision)

        def is_usable(setting: Setting) -> bool:
            return _can_run(runners.operation(setting.library), setting, given) and suits(setting)

        usable = [each for each in (choices.ranked if choices else ()) if is_usable(each.setting)]
        if given.workload.batch != self._workload.batch:  # A search for kernels would have to be repeated.
            usable = [each for each in usable if not self._searches(each.setting)] or usable
        if not usable:
            return Choice(self._plain(given, is_usable))
        best = usable[0]
        laid_out = [each for each in usable if is_channels_last(each.setting)]
        if given.channels_last and laid_out:
            usable, best = laid_out, laid_out[0]
        on_host = not self._runners[best.setting.library].on_accelerator
        share, seconds = _OWN_LIBRARY_MARGIN_ON_HOST if on_host else _OWN_LIBRARY_MARGIN
        limit = share * best.seconds + seconds
        own = [each for each in usable if each.seconds <= limit and self._is_callers(given, each.setting)]
        own = [
            each
            for each in own
            if accuracy_rank(each.setting.precision) <= accuracy_rank(best.setting.precision)
        ]
        return min(own, key=lambda each: each.seconds, default=best)

    def _searches(self, setting: Setting) -> bool:
        """Return whether building the setting involves timing several kernels."""
        return LIBRARIES[setting.library].direct and self._runners.operation(setting.library).searches(
            setting
        )

    def _is_callers(self, given: Operands, setting: Setting) -> bool:
        """Return whether a setting is the ordinary call of the arrays' own library, in their dtype."""
        if setting.library != given.adapter.module or stored_as(setting.precision) != given.form.precision:
            return False
        are_pairs = given.values[0].complex and not given.form.complex  # No library's own call takes those.
        return not are_pairs and self._runners.operation(setting.library).is_plain_cast(setting)

    def _plain(self, given: Operands, is_usable: Callable[[Setting], bool]) -> Setting:
        """Return a setting of an installed library in the arrays' own dtype that `is_usable` accepts.

        16-bit arrays may get FP32 instead. Raises `BadInput` if there is none.
        """
        dtype = given.form.precision
        for precision, name in product(
            (dtype, "fp32") if dtype in HALVES else (dtype,), self._libraries(given)
        ):
            runner = self._runners.operation(name)
            usable = [each for each in runner.settings() if each.precision == precision and is_usable(each)]
            if usable and (found := LIBRARIES[name].locate()) and self._device.kind in found.kinds:
                return max(usable, key=lambda each: (is_channels_last(each), runner.is_plain_cast(each)))
        raise BadInput(f"no installed library runs {given.workload.describe()} on these {dtype} arrays")

    def _libraries(self, given: Operands) -> list[str]:
        """Name the libraries that can run the operation on this device, in order of preference.

        The arrays' own library is first, then those commonly used for the operation, then the rest.
        """
        offering = [library.name for library in libraries_for(self._workload, self._device.kind)]
        preferred = given.adapter.module, *USUAL_LIBRARIES.get(self._workload.family, ()), *offering
        return [name for name in dict.fromkeys(preferred) if name in offering]


def _can_run(runner: OperationRunner[Any], setting: Setting, given: Operands) -> bool:
    """Return whether a library and precision supports the dtype, layout and gradients of the given arrays.

    `runner` must have been made for the batch size of those arrays.
    """
    verdicts = (rule.check(runner, setting) for rule in runner.candidate_rules)
    takes_wide = runner.routine_type(setting, given.form.precision) in WIDE
    return (
        setting in runner.settings()
        and not any(verdict and verdict.status for verdict in verdicts)
        and setting.precision not in FOUR_BIT  # It pays only with weights that are packed beforehand.
        and (not runner.adapter or given.form.precision in runner.adapter.precisions)
        and (given.channels_last or not is_channels_last(setting))
        and (not given.needs_gradient or runner.adapter is type(given.adapter))
        and (not given.real_signal or (runner.takes_real_signal and takes_wide))
    )
