"""Runs the tests of on_ranks/ in real processes."""

import sys

import pytest

from tests.forks import Forks, run_pytest
from tests.jobs import ROOT, Job, free_port


@pytest.mark.parametrize(("ranks", "chosen"), [(2, "not eight"), (4, "not eight and not other_kinds"), (8, "eight")])
def test_on_ranks(ranks, chosen):
    files = sorted((ROOT / "tests/python/on_ranks").glob("check_*.py"))
    with Forks(ranks, run_pytest, "-xq", "--disable-warnings", "-k", chosen, *map(str, files)) as job:
        assert job.succeed(600).count(" passed") == ranks


def test_on_a_gpu():
    with Forks(2, run_pytest, "-xq", "--disable-warnings", str(ROOT / "tests/python/on_gpu/check_habits.py")) as job:
        assert job.succeed(600).count(" passed") == 2


TRAINER = """
import sys, torch, transformers as hf
from pipewright.transformers import Trainer
args = hf.TrainingArguments(sys.argv[1], 2, max_steps=2, use_cpu=True, disable_tqdm=True)
assert torch.distributed.is_initialized()
net = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(40).view(8, 5) % 11]
trainer = Trainer(net, args, train_dataset=rows)
print("steps", trainer.train().global_step, "partition", trainer.pipewright.partition())
"""


def test_a_trainer_whose_arguments_have_started_torch_distributed_on_the_jobs_port(tmp_path):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (Job(sys.executable, "-c", TRAINER, tmp_path, RANK=i, LOCAL_RANK=i, **job) for i in range(2))
    with first, second:
        for partition, rank in enumerate((first, second)):
            outcome = rank.finish()
            assert f"steps 2 partition {partition}" in outcome.out, outcome.err
