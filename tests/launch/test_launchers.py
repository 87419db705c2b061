"""One program, under each launcher and under none."""

import contextlib
import re
import signal
from pathlib import Path

import pytest

from tests.jobs import BUILD, FOR_EVER, PIPEWRIGHT, TRAINER, Job, free_port, launchers, run, succeed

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


def losses_without_a_launcher(address, places, *flags):
    job = {"WORLD_SIZE": len(places), "MASTER_ADDR": address, "MASTER_PORT": free_port()}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Job(TRAINER, *flags, RANK=rank, **own, **job)) for rank, own in enumerate(places)]
        outcomes = [rank.finish(60) for rank in ranks]
    assert [outcome.status for outcome in outcomes] == [0] * len(places), [outcome.err for outcome in outcomes]
    return outcomes[0].losses


# Neither is spelled as a loopback address. The second resolves to 127.0.1.1, as a host's own name does on Debian.
@pytest.mark.parametrize("name", ["LocalHost", "0x7f000101"])
def test_one_machine_needs_no_local_world_size(name, same_losses):
    assert losses_without_a_launcher(name, [{"LOCAL_RANK": 0}, {"LOCAL_RANK": 1}]) == same_losses


def test_a_rank_that_waits_on_loopback_says_that_other_machines_cannot_reach_it():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "LocalHost", "MASTER_PORT": free_port(), "PIPEWRIGHT_RENDEZVOUS_SECONDS": 1}
    assert "no other machine can reach" in run(TRAINER, RANK=0, LOCAL_RANK=0, **job).last_words


@pytest.mark.parametrize("machines", [[(0, 2), (1, 2), (0, 1)], [(0, 1), (0, 2), (1, 2)], [(0, 2), (0, 1), (1, 2)]])
def test_machines_may_have_different_numbers_of_ranks(machines, same_losses):
    places = [{"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size} for rank, size in machines]
    timed = "--config=microbatches=4,trace_execution_times=true"
    assert losses_without_a_launcher("127.0.0.1", places, timed) == same_losses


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
