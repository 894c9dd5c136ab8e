"""Turns the search's proposals, and a model's race, into candidates, and chooses among them."""

from collections.abc import Mapping
from dataclasses import replace

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import FUNCTION_TIE, choose_lowest, choose_tuned
from precadvisor.core.precisions import TIE
from precadvisor.core.results import Candidate, Finding, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import GRADIENT_TOLERANCE
from precadvisor.tuning.report import Proposal, StepDetail, TuningReport
from precadvisor.tuning.request import TuningRequest

_WORTH_NEW_TYPES = 1.2  # A smaller gain is not worth changing the types in the caller's program.


class Ranking:
    """The candidates of `tune`: one for each proposal, followed by those that only the race tried."""

    def __init__(self, request: TuningRequest, report: TuningReport, race: Advice | None = None) -> None:
        """Turn the settings that `tune` tried into candidates with speed-ups, and pick the best.

        For a model, `race` is the result of timing it in each runtime, which adds times and candidates.
        """
        self.request, self.report, self.race = request, report, race
        listed = (race.baseline, *race.candidates) if race else ()
        raced = {setting_of(c): c for c in listed if c and "measured" in (c.evidence, c.error_evidence)}
        candidates = [self._assess(each, raced.pop(each.setting, None)) for each in report.proposals]
        candidates += self._other_runtimes(raced)
        self.candidates = [_with_speedup(candidate, candidates[0]) for candidate in candidates]
        self.original = self.candidates[0]
        self.best = self.choose(request)

    def choose(self, limits: TuningRequest) -> Candidate | None:
        """Return the best candidate among the libraries and precisions that `limits` allows, or None.

        The user's original code stays unless it is clearly slower.
        """
        usable = [c for c in self.candidates if c.status == "ok" and limits.allows(c.library, c.precision)]
        if timed := [candidate for candidate in usable if candidate.seconds]:
            return choose_tuned(timed, self.original, FUNCTION_TIE if self.report.kind == "function" else TIE)
        if limits.is_local and usable and usable[0] is self.original:  # The time ran out first.
            return self.original
        return choose_lowest([candidate for candidate in usable if self._looks_faster(candidate)] or usable)

    def on_fp32_arguments(self) -> Candidate | None:
        """Return a candidate for the user's unchanged code on FP32 arguments, if that is much faster."""
        if self.report.on_fp32_arguments is None or self.best is None:
            return None
        original, trial = self.report.on_fp32_arguments
        if not (original.seconds and trial.seconds):
            return None
        speedup = original.seconds / trial.seconds
        if speedup < _WORTH_NEW_TYPES:
            return None
        changes = {"seconds": trial.seconds, "spread": trial.spread, "speedup": speedup, "error": trial.error}
        return replace(self.original, precision="fp32", overrides={}, status="ok", findings=(), **changes)  # type: ignore[arg-type]

    def proposal_of(self, candidate: Candidate) -> Proposal | None:
        """Return the precision search's result for a candidate, or None if the search did not propose it."""
        pairs = zip(self.candidates, self.report.proposals, strict=False)
        return next((proposal for each, proposal in pairs if each is candidate), None)

    def steps_of(self, candidate: Candidate) -> tuple[StepDetail, ...]:
        """Return the tuned code's operations, each with the precision that the candidate runs it in."""
        if own := self.proposal_of(candidate):
            return own.steps
        for proposal in self.report.proposals:
            setting = proposal.setting
            if (setting.precision, dict(setting.overrides)) == (candidate.precision, candidate.overrides):
                return proposal.steps
        return tuple(
            detail._replace(step=replace(detail.step, precision=candidate.precision, problem=None))
            for detail in self.report.proposals[0].steps
        )

    def _looks_faster(self, candidate: Candidate) -> bool:
        """Return whether an untimed candidate is likely to be faster than the user's original code.

        Its precision must be fast on the device, and at least a third of the operations must run in it.
        """
        proposal = self.proposal_of(candidate)
        return bool(
            proposal and proposal.may_gain and 3 * len(candidate.overrides) <= 2 * len(proposal.steps)
        )

    def _assess(self, proposal: Proposal, raced: Candidate | None) -> Candidate:
        """Build the candidate, with its status and error, for a setting that the precision search proposed.

        `raced` is the same setting as timed in its runtime, if it was. Its time is then used, and it too must
        be accurate.
        """
        setting, trial, original = proposal.setting, proposal.trial, self.report.proposals[0]
        if raced and raced.status == "failed":
            return raced
        # An FP16 file is its own reference in the race, which is no use where that file is the problem.
        race_can_judge = original.accurate and proposal is not original
        if raced and raced.status == "inaccurate" and proposal.accurate and race_can_judge:
            return raced
        candidate = raced or Candidate(
            library=setting.library,
            precision=setting.precision,
            variant=setting.variant,
            overrides=dict(setting.overrides),
            installed=True if self.request.is_local else None,
            evidence="measured" if trial.seconds else "estimated",
            seconds=trial.seconds,
            spread=trial.spread,
        )
        # The search's error is in true arithmetic, whereas a runtime may compute FP16 in FP32.
        candidate = replace(candidate, error=trial.error, error_evidence="measured", error_data="sample")
        if proposal.accurate:
            findings = tuple(finding for finding in candidate.findings if finding.severity != "error")
            return replace(candidate, status="ok", findings=findings)
        if trial.failure:
            why = Finding("trial-failed", "error", f"It failed: {trial.failure}.")
            return replace(candidate, status="failed", findings=(why,))
        causes = [each.finding for each in self.report.diagnoses if each.precision == setting.precision]
        why = self._why_inaccurate(trial.error)
        if trial.gradient_note and (trial.gradient_error or 0) > GRADIENT_TOLERANCE:
            why = Finding("gradients" if trial.finite else "overflow", "error", trial.gradient_note)
        if proposal.objection and trial.meets(self.request.tolerance):
            why = Finding("tolerance", "error", proposal.objection)
        return replace(candidate, status="inaccurate", findings=(why, *causes))

    def _why_inaccurate(self, error: float | None) -> Finding:
        """Return the finding that explains why a setting with this error is rejected as inaccurate.

        An `error` of None means that the output was not finite, or had the wrong shape.
        """
        if error is None:
            return Finding("overflow", "error", "Its output is not finite, or has another shape.")
        if error <= self.request.tolerance:
            return Finding("tolerance", "error", f"Its error of {error:.1e} may not hold on other inputs.")
        return Finding("tolerance", "error", f"Its error of {error:.1e} is over the tolerance.")

    def _other_runtimes(self, raced: Mapping[Setting, Candidate]) -> list[Candidate]:
        """Return the candidates in `raced` with a measured time and error that cannot hide an overflow.

        `raced` holds the settings timed in each runtime that the precision search did not propose. Another
        runtime's is dropped if the search saw its precision overflow, as that runtime may compute FP16 in
        FP32.
        """
        overflows = {each.precision for each in self.report.diagnoses if each.problem == "overflow"}
        own_library = self.report.proposals[0].setting.library
        timed = [c for c in raced.values() if c.seconds and c.error_evidence == "measured"]
        return [c for c in timed if c.precision not in overflows or c.library == own_library]


def _with_speedup(candidate: Candidate, original: Candidate) -> Candidate:
    """Return the candidate with its speed over the original's, if both were timed."""
    speedup = original.seconds / candidate.seconds if original.seconds and candidate.seconds else None
    return replace(candidate, speedup=speedup, speedup_range=None)
