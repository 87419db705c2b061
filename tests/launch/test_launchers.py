"""One program, under each launcher and under none."""

import re
import signal
from pathlib import Path

import pytest

from tests.jobs import BUILD, FOR_EVER, PIPEWRIGHT, TRAINER, Job, launchers, run, succeed

LAUNCHERS = list(launchers(1))


@pytest.fixture(scope="module")
def same_losses():
    losses = succeed(TRAINER).losses
    assert len(losses) == 4
    return pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launcher_gives_the_losses_of_one_process(launcher, same_losses):
    outcome = succeed(*launchers(4)[launcher], TRAINER)
    assert len(re.findall("^pid", outcome.out, re.MULTILINE)) == 4
    assert outcome.losses == same_losses


def test_a_program_that_has_used_threads_and_tensors_starts_ranks(same_losses):
    assert succeed(TRAINER, "--spawn=4").losses == same_losses


def test_alone_an_uncaught_error_is_one_line():
    outcome = run(TRAINER, "--config=partitions=2")
    assert outcome.status == 1
    assert re.fullmatch(r"pipewright: .*partitions=2.*\n", outcome.err)


def test_another_libtorch_is_named_with_both_versions():
    outcome = run(TRAINER, LD_PRELOAD=BUILD / "tests/launch/liblaunch_other_libtorch.so")
    assert outcome.status == 1
    assert re.search(r"built against LibTorch 2\.\d+\.\d+, but LibTorch 1\.13\.0 is loaded", outcome.err)


@pytest.mark.parametrize(
    "inherited",
    [
        {"PMI_SIZE": 128},
        {"SLURM_NTASKS": 128, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 128, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 128, "SLURM_STEP_ID": 0xFFFFFFFA},
        {"WORLD_SIZE": 128, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1},
    ],
)
def test_with_inherited_variables_it_runs_alone_and_says_how_to_start_all(inherited, same_losses):
    outcome = succeed(TRAINER, **inherited)
    assert outcome.losses == same_losses
    assert re.fullmatch(r"pipewright: \w+=128 is inherited, .* runs alone\. To start all tasks, .*\n", outcome.err)
    assert "ignored: " in succeed(PIPEWRIGHT, "env", **inherited).out


def test_on_several_machines_without_an_address_it_says_what_to_set():
    step = {"SLURM_PROCID": 9, "SLURM_STEP_NUM_TASKS": 10, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 3}
    step |= {"SLURM_NODEID": 2, "SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2"}
    assert "Set PIPEWRIGHT_RENDEZVOUS=HOST:PORT" in run(TRAINER, **step).err
    shown = succeed(PIPEWRIGHT, "env", PIPEWRIGHT_RENDEZVOUS="localhost:5", **step).out
    assert "rank 9 of 10; on this machine, 1 of 2" in shown


def test_the_innermost_launcher_wins():
    shown = succeed(*launchers(1)["mpirun"], *launchers(2)["torchrun"], PIPEWRIGHT, "env").out
    assert "ignored: torchrun comes first" in shown
    assert "rank 1 of 2" in shown


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_throw_in_the_programs_own_code_ends_all_with_its_message(launcher):
    outcome = run(*launchers(4)[launcher], TRAINER, "--victim=0", "--phase=logging", "--fault=throw")
    assert outcome.status != 0
    assert outcome.seconds_after_fault() < 10
    last = outcome.err.partition("Root Cause")[2] if launcher == "torchrun" else outcome.last_words
    assert re.search(r"rank 0 on \S+ failed first: the logger is out of ink", last)
    if launcher == "pipewright":
        assert outcome.err.endswith("out of ink\n")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_job_on_one_machine_listens_on_loopback_and_ends_with_its_launcher(launcher):
    with Job(*launchers(2)[launcher], TRAINER, FOR_EVER) as job:
        job.await_output("loss")
        sockets = {str(link.readlink()) for pid in job.ranks for link in Path(f"/proc/{pid}/fd").iterdir()}
        rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
        listening = {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
        assert listening == {"0100007F"}
        job.process.send_signal(signal.SIGKILL)
        job.finish()


def test_torchrun_restarts_on_its_old_store(tmp_path, same_losses):
    *torchrun, no_python = launchers(2)["torchrun"]
    fault = ("--victim=1", "--phase=backward", "--fault=kill", "--faulty_starts=1")
    outcome = succeed(*torchrun, "--max-restarts=1", no_python, TRAINER, f"--folder={tmp_path}", *fault)
    assert "fault at" in outcome.out
    assert outcome.losses == same_losses
