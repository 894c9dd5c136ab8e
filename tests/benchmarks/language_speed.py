"""Fits llama.cpp's figures in database/language_runtimes.toml, and checks them on the reports left out.

    python -m tests.benchmarks.language_speed [--fit]

The reports are model-labelled, in tokens a second, each with its source. The scoreboards' rows, which are
fitted, are second hand. The F16 prompts among the "table" ones set a figure by hand.
--fit prints the figures that suit them best.
"""

import json
import math
import statistics
import sys
from itertools import groupby
from pathlib import Path

import numpy as np

from precadvisor.api.question import parse_question
from precadvisor.catalog.facts.checkpoints import schemes
from precadvisor.catalog.facts.language_runtimes import speed
from precadvisor.catalog.targets import resolve_target
from precadvisor.core.setting import Setting
from precadvisor.estimates.language import conditions_of, modelled_seconds

REPORTS = [json.loads(line) for line in (Path(__file__).parent / "llama_cpp_reports.jsonl").open()]
PHASES = {"decoding": "llm-decode", "prompt_of_512": "llm-prefill"}
FITTED = ("bandwidth", "layer_seconds", "own_peak", "fp32_peak")
# With one model in the fit, bandwidth and overhead trade against each other, so both are kept plausible.
BOUNDS = ((0.1, 30e-6, 0.01, 0.1), (1.05, 1e-3, 1, 5))


class Report:
    def __init__(self, row, phase):
        self.row, self.phase, self.device = row, phase, resolve_target(row["device"]).profile.devices[0]
        tokens = row["context"] if phase == "decoding" else 512
        self.network = parse_question(PHASES[phase], model=row["model"], shape=tokens).workload
        precision = next(scheme.precision for scheme in schemes() if scheme.name == row["scheme"])
        self.setting = Setting("llama.cpp", precision, (row["scheme"],))
        self.figures = speed(conditions_of(self.setting, self.device))

    def ratio(self, **figures):
        """Our speed over the reported one."""
        seconds = modelled_seconds(self.network, self.setting, self.device, self.figures._replace(**figures))
        return self.network.tokens / seconds / self.row[self.phase]


def reports(use, phases=PHASES):
    return [Report(row, phase) for row in REPORTS for phase in phases if row["use"] == use and phase in row]


def median_error(some):
    return statistics.median(abs(report.ratio() - 1) for report in some)


def fit():
    from scipy.optimize import least_squares

    for kind, group in groupby(reports("fit"), lambda report: report.device.kind):
        some = list(group)

        def errors(logarithms, some=some):
            return [math.log(r.ratio(**dict(zip(FITTED, np.exp(logarithms), strict=True)))) for r in some]

        start = np.log([getattr(some[0].figures, name) for name in FITTED])
        found = least_squares(errors, start, bounds=np.log(BOUNDS), loss="soft_l1", f_scale=0.1).x
        print(kind, *(f"{name} = {value:.3g}," for name, value in zip(FITTED, np.exp(found), strict=True)))


def check():
    for use in ("fit", "thread", "table"):
        for phase in PHASES:
            some = reports(use, [phase])
            inside = sum(
                abs(math.log(r.ratio())) <= math.log(r.figures.uncertainty[phase != "decoding"]) for r in some
            )
            print(f"{use}, {phase}: median error {median_error(some):.1%}; {inside} of {len(some)} in range")
            for report in (report for report in some if abs(report.ratio() - 1) > 0.15):
                print(
                    f"  {report.ratio():.2f}", *map(report.row.get, ("device", "model", "scheme", "context"))
                )


if __name__ == "__main__":
    fit() if "--fit" in sys.argv else check()
