"""However a job is stopped, its work is kept."""

import os
import random
import re
import signal
import sys
import time

import pytest

from tests.forks import Forks
from tests.jobs import PIPEWRIGHT, ROOT, Job, eventually, launchers, run, succeed
from tests.python import long_run

LONG_RUN = (sys.executable, ROOT / "tests/python/long_run.py")


def assert_saved(output, folder):
    steps = re.search(r"saved (\d+)", output)[1]
    assert re.search(f"whole, .* {steps} train steps", succeed(PIPEWRIGHT, "checkpoint", "inspect", folder).out)


@pytest.mark.parametrize(
    ("start_method", "stop"), [("fork", signal.SIGUSR1), ("spawn", signal.SIGTERM), ("forkserver", signal.SIGTERM)]
)
def test_a_signal_to_each_ranks_process_group_spares_its_data_loader(tmp_path, start_method, stop):
    with Job(*launchers(1)["pipewright"], "setsid", *LONG_RUN, "until_stopped", tmp_path, start_method) as job:
        job.await_output("training")
        os.killpg(int(job.ranks[0]), stop)
        outcome = job.finish()
    assert outcome.status == 0, outcome.err
    assert_saved(outcome.out, tmp_path)


STARTS = {
    "torchrun": lambda: (*launchers(2)["torchrun"], *LONG_RUN, "until_stopped"),
    "a shell under torchrun": lambda: (
        *launchers(2)["torchrun"],
        "sh",
        "-c",
        '"$0" "$@"; :',
        *LONG_RUN,
        "until_stopped",
    ),
    "pw.launch": lambda: (*LONG_RUN, "launching"),
}


@pytest.mark.parametrize("start", STARTS)
def test_sigterm_to_the_launchers_process_group_ends_with_a_checkpoint(tmp_path, start):
    with Job(*STARTS[start](), tmp_path) as job:
        job.await_output("training")
        job.signal_group(signal.SIGTERM)
        job.await_output("saved")
        outcome = job.finish()
    assert outcome.status != 0
    assert_saved(outcome.out, tmp_path)


def test_fifty_kills_during_background_saves_lose_no_checkpoint(tmp_path):
    def losses(output):
        return {int(step): loss for step, loss in re.findall(r"step (\d+) loss (\S+)\n", output)}

    folder = tmp_path / "killed"
    draw = random.Random(0)
    seen, known_saved, hits = [], 0, 0
    for _ in range(200):
        with Forks(2, long_run.saving_in_the_background, folder) as job:
            eventually(lambda: len(losses(job.output)) >= 2)
            time.sleep(draw.random() / 20)
            job.kill()
            assert int(re.search(r"resumed (\d+)", job.output)[1]) >= known_saved
            assert "damaged" not in job.output and "older checkpoint" not in job.output
            seen += losses(job.output).items()
        # Each save waits for the one before it.
        known_saved = seen[-1][0] - 2
        # A kill counts only if it leaves a checkpoint half written or half deleted.
        hits += any(folder.glob("*.partial"))
        if hits == 50:
            break
    assert hits == 50
    succeed(PIPEWRIGHT, "checkpoint", "inspect", folder)
    with Forks(2, long_run.saving_in_the_background, tmp_path / "calm", max(seen)[0]) as job:
        assert set(seen) <= losses(job.succeed()).items()


@pytest.mark.parametrize("how", ["return", "raise"])
def test_the_exit_waits_for_a_background_save(tmp_path, how):
    outcome = run(*launchers(2)["pipewright"], *LONG_RUN, "leaving_at_once", tmp_path, how)
    assert outcome.status == (how == "raise"), outcome.err
    assert_saved("saved 1", tmp_path)


def test_a_background_save_that_fails_after_the_last_call_fails_the_exit(tmp_path):
    outcome = run(*LONG_RUN, "leaving_at_once", tmp_path, "full")
    assert outcome.status == 1
    assert re.fullmatch(r"pipewright: the checkpoint .* in the background is lost.* Make room.*\n", outcome.err)
