"""Runs the tests of on_ranks/ in real processes."""

import pytest

from tests.forks import Forks, run_pytest
from tests.jobs import ROOT


@pytest.mark.parametrize(("ranks", "chosen"), [(2, "not eight"), (4, "not eight and not other_kinds"), (8, "eight")])
def test_on_ranks(ranks, chosen):
    files = sorted((ROOT / "tests/python/on_ranks").glob("check_*.py"))
    with Forks(ranks, run_pytest, "-xq", "--disable-warnings", "-k", chosen, *map(str, files)) as job:
        assert job.succeed(600).count(" passed") == ranks


def test_on_a_gpu():
    with Forks(2, run_pytest, "-xq", "--disable-warnings", str(ROOT / "tests/python/on_gpu/check_habits.py")) as job:
        assert job.succeed(600).count(" passed") == 2
