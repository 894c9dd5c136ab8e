"""Fits the estimator's factors to the records, and writes database/fitted/.

python -m tests.benchmarks.fit [--published FOLDER] [--check]

FOLDER is what `published.py` wrote, by default ../shared/published/. Where that is absent, a fit that rests
on published timings is left as it is.
`--check` writes nothing, and fails if the result differs from what is shipped.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from precadvisor.catalog.facts.libraries import FITTED, Fitted, fit_name
from precadvisor.catalog.facts.records import Record, read_records
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.resources import DATABASE
from precadvisor.estimates.factors import GROUPS, model_name, traits
from precadvisor.estimates.neighbours import Neighbour
from precadvisor.estimates.ranges import UNRECORDED, covered, kinds_of_case
from precadvisor.estimates.roofline import Roofline, Terms, TimeParts, combine_call, combine_kernel
from precadvisor.libraries import wrapped_library
from precadvisor.workloads import WORKLOADS

PUBLISHED = Path(__file__).parents[3] / "shared" / "published"
NEEDS_PUBLISHED = ("gpu-products", "gpu-elementwise")
# For each level of trait: how far from 0 the logarithm of each of its factors is expected to lie. A library's
# memory traffic and overheads hardly depend on the precision, and each publisher's host has its own speed.
PRIORS = {
    "library": {"arithmetic": 0.25, "memory": 0.25, "launch": 0.25, "host": 0.25}
    | dict.fromkeys((*GROUPS["arithmetic"], *GROUPS["memory"]), 0.2),
    "path": {"arithmetic": 0.3, "memory": 0.05, "launch": 0.15} | dict.fromkeys(GROUPS["arithmetic"], 0.2),
    "setting": {"arithmetic": 0.25, "memory": 0.15, "launch": 0.15},
    "training": {"arithmetic": 0.1, "memory": 0.1},
    "calls": {"host": 0.2},
    "class": {"arithmetic": 0.3, "memory": 0.1, "launch": 0.3},
    "host": {"host": 0.5},
    "balance": {"arithmetic": 0.15},
    "design": {"arithmetic": 0.05, "memory": 0.03, "launch": 0.1},
    "model": {"arithmetic": 0.05, "memory": 0.03},
    "outline": {"arithmetic": 0.1, "memory": 0.25, "launch": 0.15, "host": 0.15},
    "machine": {"host": 0.15},
}
MEMORY_BOUND = ("fft", "elementwise")  # On every recorded GPU, so their records say nothing of arithmetic.
NOISE = 0.15  # Of one timing about the roofline. Errors well beyond it count for less.
FULL_WEIGHT = 30  # Timings of one library on one device. More of them share that many votes.
HELD = 0.8
FEWEST_ERRORS, FEWEST_DEVICES = 20, 3
FEWEST_OWN_ERRORS = 100  # The fit has seen these timings, and follows a few of them too closely.
STEPS, STEPS_FROM_NEARBY = 30, 4


class Sample(NamedTuple):
    record: Record
    roofline: Roofline
    seconds: float
    device: str


@cache
def named_device(product):
    return resolve_name(product).profile.devices[0]


def read_samples(published):
    """Return our timings and those in the published folder, by the name of their fit."""
    return samples_in([DATABASE / "records", published])


def samples_in(folders):
    """Return the timings in the folders' record files, by the name of their fit.

    Ratios from public reports stay out, so that the reports can test the result.
    """
    samples = defaultdict(list)
    for path in (path for folder in folders for path in sorted(folder.glob("*.jsonl"))):
        for record in (record for record in read_records(path) if not record.relative):
            family = WORKLOADS[record.workload["name"]].family
            neighbour = Neighbour(1, record, family)
            device = named_device(record.product) if record.product else record.device
            for setting, seconds in neighbour.times.items():
                if not wrapped_library(setting.library, family, device.kind):
                    roofline = Roofline(neighbour.workload, setting, device)
                    samples[fit_name(family, device.kind)].append(
                        Sample(record, roofline, seconds, model_name(device))
                    )
    return samples


class Problem:
    """Least squares on the logarithm of time, with a prior that draws each factor towards 1."""

    def __init__(self, samples):
        self.samples, self.overlapped = samples, samples[0].roofline.overlapped
        self.truth = np.log([sample.seconds for sample in samples])
        self.devices = np.array([sample.device for sample in samples])
        sets = [(s.device, s.roofline.workload.family, s.roofline.setting.library) for s in samples]
        counts = Counter(sets)
        self.weights = np.array([min(FULL_WEIGHT / counts[name], 1) for name in sets])

        kernels = [(i, n, *terms) for i, s in enumerate(samples) for n, terms in s.roofline.terms()]
        owners, self.repeats, *terms = np.array(kernels).T.copy()
        self.owners, self.terms = owners.astype(int), Terms(*terms)

        # `design` takes the factors to each sample's logarithm for each term.
        self.columns, entries, count = {}, [], len(Terms._fields)
        used = np.array([np.bincount(self.owners, term, len(samples)) > 0 for term in self.terms]).T
        if self.overlapped and samples[0].roofline.workload.family in MEMORY_BOUND:
            used[:, : len(GROUPS["arithmetic"])] = False
        for index, sample in enumerate(samples):
            for trait, strength in traits(sample.roofline).items():
                for name in PRIORS[trait.split()[0]]:
                    for term in map(Terms._fields.index, GROUPS.get(name, (name,))):
                        if used[index, term]:
                            column = self.columns.setdefault((trait, name), len(self.columns))
                            entries.append((index * count + term, column, strength))
        rows, columns, values = zip(*entries, strict=True)
        self.design = sparse.csr_array((values, (rows, columns)), (len(samples) * count, len(self.columns)))
        self.stiffness = np.array([(NOISE / PRIORS[t.split()[0]][name]) ** 2 for t, name in self.columns])

    def kernel_factors(self, solution):
        logarithms = (self.design @ solution).reshape(len(self.samples), -1)
        return Terms(*np.exp(logarithms).T[:, self.owners])

    def timing(self, factors):
        parts = combine_kernel(self.terms, factors)
        return TimeParts(
            *(np.bincount(self.owners, self.repeats * part, len(self.samples)) for part in parts)
        )

    def predict(self, factors):
        return np.log(combine_call(self.timing(factors), self.overlapped))

    def linearise(self, solution):
        """The errors, and their derivatives by each factor."""
        factors, step = self.kernel_factors(solution), 1e-4
        predicted = self.predict(factors)
        nudged = (factors._replace(**{n: f * np.exp(step)}) for n, f in factors._asdict().items())
        slopes = np.array([(self.predict(each) - predicted) / step for each in nudged]).T
        starts = np.arange(0, slopes.size + 1, slopes.shape[1])
        by_term = sparse.csr_array((slopes.ravel(), np.arange(slopes.size), starts))
        return predicted - self.truth, by_term @ self.design

    def solve(self, without=None, start=None, steps=STEPS):
        """Gauss-Newton steps, with Huber's weights. `without` is a device to leave out."""
        solution = np.zeros(len(self.columns)) if start is None else start
        for _ in range(steps):
            errors, slopes = self.linearise(solution)
            weights = self.weights * (self.devices != without) / np.maximum(np.abs(errors) / NOISE, 1)
            weighted = (sparse.diags_array(weights) @ slopes).T
            curvature = (weighted @ slopes).toarray() + np.diag(self.stiffness)
            step = linalg.cho_solve(
                linalg.cho_factor(curvature), weighted @ errors + self.stiffness * solution
            )
            before, step = self.loss(errors, solution, without), step / max(np.abs(step).max(), 1)
            tries = (solution - step / 2**halvings for halvings in range(6))
            solution = next((t for t in tries if self.loss(self.errors(t), t, without) < before), solution)
        return solution

    def loss(self, errors, solution, without):
        huber = np.where(np.abs(errors) < NOISE, errors**2, NOISE * (2 * np.abs(errors) - NOISE))
        return huber @ (self.weights * (self.devices != without)) + self.stiffness @ solution**2

    def errors(self, solution):
        return self.predict(self.kernel_factors(solution)) - self.truth

    def left_out_errors(self, solutions):
        """Each sample's error in the fit without its device."""
        errors = np.zeros(len(self.samples))
        for device, solution in solutions.items():
            own = self.devices == device
            errors[own] = self.errors(solution)[own]
        return errors

    def result(self, solution, left_out, without=None):
        factors, recorded = defaultdict(dict), defaultdict(set)
        for (trait, name), value in sorted(zip(self.columns, solution.round(2).tolist(), strict=True)):
            if abs(value) > 0.01:
                factors[trait][name] = value
        timings = np.array(self.timing(self.kernel_factors(solution))).T
        errors, anchors = defaultdict(lambda: defaultdict(list)), {}
        for sample, timing, own, error in zip(
            self.samples, timings, self.errors(solution), left_out, strict=True
        ):
            if sample.device == without:
                continue
            kinds = kinds_of_case(sample.roofline, TimeParts(*timing))
            recorded[kinds[-1]].update(covered(sample.roofline))
            found = {"seconds": error, "same_model": own}
            key = id(sample.record), sample.roofline.setting.library
            if key in anchors:  # Against the record's first setting of that library.
                found["ratio"] = error - anchors[key]
            anchors.setdefault(key, error)
            for kind in kinds:
                for name, value in found.items():
                    errors[kind][name].append((sample.device, abs(value)))
        widths = {kind: widths_of(errors[kind], kind in recorded) for kind in sorted(errors)}
        listed = {name: sorted(recorded[name]) for name in sorted(recorded)}
        return Fitted(dict(factors), {kind: found for kind, found in widths.items() if found}, listed)


def widths_of(errors, widest_kind):
    """A device or two say little of the others, so their range is at least half as wide as with no record."""
    widths = {}
    for name, found in errors.items():
        devices, values = zip(*found, strict=True)
        width = round(max(float(np.quantile(values, HELD)), 0.05), 2)
        if name == "same_model":
            widths |= {name: width} if len(values) >= FEWEST_OWN_ERRORS else {}
        elif len(values) >= FEWEST_ERRORS and len(set(devices)) >= FEWEST_DEVICES:
            widths[name] = width
        elif widest_kind:
            widths[name] = max(width, round(getattr(UNRECORDED, name) / 2, 2))
    return widths


def fit(samples):
    problem = Problem(samples)
    solution = problem.solve()
    others = {name: problem.solve(name, solution, STEPS_FROM_NEARBY) for name in sorted(set(problem.devices))}
    return problem.result(solution, problem.left_out_errors(others))


def as_text(fitted):
    """JSON with a line for each entry, so that a new fit shows in a diff."""

    def table(entries):
        return ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    return (
        "{\n"
        + ",\n".join(f'"{name}": {{\n{table(part)}\n}}' for name, part in fitted._asdict().items())
        + "\n}\n"
    )


def largest_difference(fitted, shipped):
    """Rounding can differ in the last digit between one BLAS and another."""
    ours, theirs = (
        {
            (trait, name): value
            for trait, row in (each.factors | each.errors).items()
            for name, value in row.items()
        }
        for each in (fitted, shipped)
    )
    differences = [abs(ours.get(key, 0) - theirs.get(key, 0)) for key in ours | theirs]
    return max(differences) if fitted.recorded == shipped.recorded else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, default=PUBLISHED)
    parser.add_argument("--check", action="store_true")
    arguments, differing = parser.parse_args(), 0
    has_published = any(arguments.published.glob("*.jsonl"))
    if not has_published and arguments.published != PUBLISHED:
        parser.error(f"{arguments.published} holds no published timings")
    for name, samples in read_samples(arguments.published).items():
        if name in NEEDS_PUBLISHED and not has_published:
            print(f"{name}: left as it is, as {PUBLISHED} holds no published timings")
            continue
        fitted, path = fit(samples), FITTED / f"{name}.json"
        report = f"{name}: {sum(map(len, fitted.factors.values()))} factors from {len(samples)} timings"
        if arguments.check:
            difference = largest_difference(fitted, Fitted(**json.loads(path.read_text(encoding="utf-8"))))
            differing += difference > 0.025
            report += f", at most {difference:.2f} from those shipped"
        else:
            path.write_text(as_text(fitted), encoding="utf-8")
        print(report)
    return differing


if __name__ == "__main__":
    sys.exit(main())
