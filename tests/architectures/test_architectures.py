"""Sweeps transformers' architectures on two ranks. ARCHITECTURES='masked/* */t5' chooses some, by name or pattern."""

import collections
import fnmatch
import json
import os
import time

import pytest

from tests.architectures.sweep import sweep
from tests.architectures.tiny_models import FAMILIES, NAMES
from tests.forks import Forks

PATTERNS = os.environ.get("ARCHITECTURES", "").split()
CHOSEN = [name for name in NAMES if not PATTERNS or any(fnmatch.fnmatch(name, pattern) for pattern in PATTERNS)]
COLUMNS = ("plain", "step", "save", "load")
SECONDS_FOR_A_VERDICT = 120

Outcome = collections.namedtuple("Outcome", "verdict reason")


def run_job(names, folder):
    """Returns the outcomes as far as the job came. The one that it did not come to is WRONG."""
    file = folder / "results"
    file.touch()
    with Forks(2, sweep, names, folder) as job:
        size, deadline = 0, time.monotonic() + SECONDS_FOR_A_VERDICT
        while any(rank.is_alive() for rank in job.ranks) and time.monotonic() < deadline:
            time.sleep(0.2)
            if file.stat().st_size > size:
                size, deadline = file.stat().st_size, time.monotonic() + SECONDS_FOR_A_VERDICT
        statuses = [rank.exitcode for rank in job.ranks]
        ending = f"the job {'hung' if None in statuses else f'ended with {statuses}'}: {job.output[-600:]}"
    results = collections.defaultdict(dict)
    for name, column, *outcome in map(json.loads, file.read_text().splitlines()):
        results[name][column] = Outcome(*outcome)
    for name in names:
        row = results[name]
        if len(row) < len(COLUMNS) and (not row or row["plain"].verdict != "unfit"):
            results[name] = dict.fromkeys(COLUMNS, Outcome("WRONG", ending)) | row
            return results
    assert statuses == [0, 0], ending
    return results


def print_report(results):
    counted = [("plain", "unfit"), *(("step", verdict) for verdict in ("exact", "warned of", "refused", "WRONG"))]
    counted += [("save", "ok"), ("load", "ok")]
    print(f"\n{'':8}", *(f"{column + 's' if verdict == 'ok' else verdict:>9}" for column, verdict in counted))
    for family in (*FAMILIES, ""):
        rows = [row for name, row in results.items() if name.startswith(family)]
        counts = collections.Counter((column, outcome.verdict) for row in rows for column, outcome in row.items())
        print(f"{family or 'all':8}", *(f"{counts[key]:9}" for key in counted))
    for column in COLUMNS:
        for name, row in results.items():
            if column in row and row[column].reason:
                print(f"{name}, {column}, {row[column].verdict}: {' '.join(row[column].reason.split())[:700]}")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The outcomes of the architectures that plain PyTorch can train."""
    results = {}
    while names := [name for name in CHOSEN if name not in results]:
        results |= run_job(names, tmp_path_factory.mktemp("job"))
    print_report(results)
    fit = {name: row for name, row in results.items() if row["plain"].verdict != "unfit"}
    assert fit, "no architecture was swept"
    return fit


def names_with(verdict, column, swept):
    return [name for name, row in swept.items() if row[column].verdict == verdict]


@pytest.mark.skipif(bool(PATTERNS), reason="only some were chosen")
def test_at_least_170_are_swept(swept):
    assert len(swept) >= 170


@pytest.mark.skipif(bool(PATTERNS), reason="only some were chosen")
def test_at_least_98_percent_are_exact(swept):
    assert len(names_with("exact", "step", swept)) >= 0.98 * len(swept)


@pytest.mark.parametrize("column", ["step", "save", "load"])
def test_none_is_wrong(column, swept):
    assert not names_with("WRONG", column, swept)
