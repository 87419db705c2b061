"""Spark's TorchDistributor, in local mode."""

import re
import sys

import pytest
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession

from tests.jobs import ROOT, succeed

PROGRAM = ROOT / "tests/python/program.py"


@pytest.fixture(scope="module")
def distributor():
    with (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .getOrCreate()
    ):
        yield TorchDistributor(num_processes=2, local_mode=True, use_gpu=False)


@pytest.fixture
def train():
    """As a notebook would define it, so that it is pickled by value."""
    names = {"__name__": "notebook"}
    exec(PROGRAM.read_text(), names)
    return names["train"]


def test_it_gives_the_loss_of_one_process(distributor, train):
    assert distributor.run(train) == pytest.approx(succeed(sys.executable, PROGRAM).losses[-1], abs=1e-5)


def test_a_failure_on_rank_zero_shows_its_own_message(distributor, train, capsys):
    with pytest.raises(RuntimeError, match="View stdout logs"):
        distributor.run(train, 3, 0)
    root_cause = capsys.readouterr().out.partition("Root Cause")[2]
    assert re.search(r"rank 0 on \S+ failed first: LookupError: the logger is out of ink", root_cause)
