"""The checks of the Trainer and of hub folders hold for the latest releases of transformers and PEFT too."""

from tests.forks import Forks, run_pytest
from tests.jobs import ROOT


def test_on_two_ranks():
    files = [str(ROOT / f"tests/python/on_ranks/check_{name}.py") for name in ("hub_folders", "trainer")]
    with Forks(2, run_pytest, "-xq", "--disable-warnings", *files) as job:
        assert job.succeed(600).count(" passed") == 2
