"""Runs the tests of on_ranks/ in real processes."""

import pytest

from tests.jobs import ROOT, launchers, run


@pytest.mark.parametrize(("ranks", "chosen"), [(2, "not eight"), (4, "not eight and not other_kinds"), (8, "eight")])
def test_on_ranks(ranks, chosen):
    files = sorted((ROOT / "tests/python/on_ranks").glob("check_*.py"))
    outcome = run(
        *launchers(ranks)["pipewright"], "pytest", "-xq", "--disable-warnings", "-k", chosen, *files, seconds=600
    )
    assert outcome.status == 0, outcome.out + outcome.err
