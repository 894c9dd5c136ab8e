"""Gathers what the page of a run shows: each line of the user's source, with its time and its notes."""

import os
from collections import Counter, defaultdict

from precadvisor.pages.script import Listing, SourceLine, render_page
from precadvisor.scripts import wording
from precadvisor.scripts.outcome import Outcome
from precadvisor.scripts.record import Line

_LEAST_SHARE = 0.005


def page_of(outcome: Outcome) -> str:
    """Return the HTML page for a run."""
    advice, profile = outcome.advice, outcome.profile
    shares = Counter[Line]()
    for (stack, _), seconds in profile.seconds.items():
        shares.update(dict.fromkeys(stack[-1:], seconds / profile.total))
    notes: dict[tuple[str | None, int | None], list[str]] = defaultdict(list)
    for site in advice.sites:
        gain = f" Gain {site.speedup:.2f}×, error {site.error:.1e}." if site.speedup and site.error else ""
        notes[site.file, site.line] += [site.reason + gain] if site.reason else []
    for finding in advice.findings:
        notes[finding.file, finding.line].append(f"{finding.message} {finding.fix or ''}")
    listings = [
        Listing(
            os.path.basename(path),
            [
                SourceLine(
                    number,
                    text.rstrip("\n").expandtabs(4),
                    shares[path, number] if shares[path, number] >= _LEAST_SHARE else 0,
                    getattr(profile.types_of((path, number)), "precision", "")
                    if (path, number) in shares
                    else "",
                    notes[path, number],
                )
                for number, text in enumerate(file.lines, 1)
            ],
        )
        for path, file in profile.files.items()
        if any(line[0] == path for line in (*shares, *notes))
    ]
    patch = outcome.patch.decode(errors="replace")
    return render_page(advice.headline, wording.rows(advice), notes[None, None], listings, patch)
