"""A Trainer script that is killed and resumed logs and saves what the stock class does in one process."""

import json
import sys

import peft
import pytest
import torch
import transformers as hf

from tests.jobs import PIPEWRIGHT, ROOT, Job, succeed

SCRIPT = [sys.executable, ROOT / "tests/hub/trainer_script.py"]
SECONDS = 900
# TRL does not save its count of tokens, so that starts again after a resume, in the stock class too.
UNCOMPARED = ("runtime", "second", "preparation", "train_loss", "flos", "num_tokens")


def history(folder):
    entries = json.loads((folder / "history.json").read_text())
    return [
        {name: one for name, one in entry.items() if not any(word in name for word in UNCOMPARED)} for entry in entries
    ]


def load(folder):
    kind = peft.AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else hf.AutoModelForSeq2SeqLM
    return torch.nn.utils.parameters_to_vector(kind.from_pretrained(folder).parameters())


@pytest.mark.parametrize(
    ("task", "ranks", "replicas", "config"),
    [
        ("t5", 2, 1, "partitions=2"),
        ("led", 8, 2, "partitions=4,ddp=true,placement_strategy=spread"),
        ("sft", 2, 1, "partitions=2"),
        ("dpo", 2, 1, "partitions=2"),
    ],
)
def test_one_changed_line(task, ranks, replicas, config, tmp_path):
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    succeed(*SCRIPT, task, stock, "--stock", f"--accumulate={2 * replicas}", seconds=SECONDS)
    command = [PIPEWRIGHT, "launch", f"-n={ranks}", "--", *SCRIPT, task, ours]
    with Job(*command, "--die-after=3", PIPEWRIGHT_CONFIG=config) as job:
        killed = job.finish(SECONDS)
    assert "signal 9" in killed.last_words, killed.err
    succeed(*command, "--resume", seconds=SECONDS, PIPEWRIGHT_CONFIG=config)

    worst = {}
    assert len(history(ours)) == 7
    for own, theirs in zip(history(ours), history(stock), strict=True):
        for name, value in theirs.items():
            worst[name] = max(worst.get(name, 0), abs(own[name] - value) / max(abs(value), 1))
    print(
        f"\n{task}: largest differences",
        {name: f"{difference:.0e}" for name, difference in worst.items() if difference},
    )
    assert max(worst.values()) < 1e-4
    own, theirs, halfway = (load(folder) for folder in (ours / "final", stock / "final", stock / "checkpoint-2"))
    assert (own - theirs).norm() < 0.01 * (theirs - halfway).norm()
