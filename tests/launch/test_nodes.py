"""Several launchers in one job, here all on loopback."""

import re
import signal

import pytest

from tests.jobs import FOR_EVER, PIPEWRIGHT, TRAINER, TWO_BY_TWO, Job, free_port, launchers, run, succeed


@pytest.fixture
def node():
    port = free_port()
    return lambda rank, nodes=2: (
        PIPEWRIGHT,
        "launch",
        "-n=2",
        f"--nodes={nodes}",
        f"--node-rank={rank}",
        f"--rendezvous=127.0.0.1:{port}",
    )


def test_two_nodes_restart_together_and_strangers_are_turned_away(node, tmp_path):
    expected = succeed(*launchers(4)["pipewright"], TRAINER, TWO_BY_TWO).losses
    command = (
        "--max-restarts=1",
        TRAINER,
        TWO_BY_TWO,
        f"--folder={tmp_path}",
        "--victim=3",
        "--phase=backward",
        "--fault=kill",
        "--faulty_starts=1",
    )
    with Job(*node(0), *command) as first:
        assert "turned away" in run(*node(1), TRAINER, "--steps=9").err
        assert "Another job has that port" in run(*node(0), *command).err
        second = succeed(*node(1), *command)
        outcome = first.finish()
    assert (outcome.status, outcome.losses) == (0, expected)
    for err in (outcome.err, second.err):
        assert re.search(r"rank 3 on \S+ failed first: it was ended by signal 9.*\n.*restart 1 of 1", err)


@pytest.mark.parametrize("ended", [0, 1])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_when_one_launcher_is_ended_the_other_ends_too(node, ended, how):
    with Job(*node(0), TRAINER, FOR_EVER) as first, Job(*node(1), TRAINER, FOR_EVER) as second:
        first.await_output("loss")
        jobs = [first, second]
        jobs[ended].process.send_signal(how)
        survivor = jobs[1 - ended].finish(30)
        jobs[ended].finish(30)
    assert survivor.status != 0
    assert ("stopped by signal 15" if how == signal.SIGTERM else f"rank {2 * ended} ") in survivor.last_words


def test_a_failed_rendezvous_says_who_was_expected_who_came_and_where(node):
    with Job(*node(0, 3), "true", PIPEWRIGHT_RENDEZVOUS_SECONDS=5) as first:
        outcomes = run(*node(2, 3), "true"), first.finish()
    for outcome in outcomes:
        assert outcome.status == 1
        assert re.search(
            r"at 127\.0\.0\.1:\d+ expects 3 nodes\. Came: nodes 0, 2 on \S+\. Missing: node 1\. Check", outcome.err
        )
    alone = run(*node(1), "true", PIPEWRIGHT_RENDEZVOUS_SECONDS=1)
    assert re.fullmatch(
        r"pipewright: node 1 of 2, on \S+, could not reach .* at 127\.0\.0\.1:\d+ in 1s\. Check .*\n", alone.err
    )


def test_a_rank_that_exits_without_joining_is_named_at_once():
    outcome = run(*launchers(2)["pipewright"], "sh", "-c", '[ $PIPEWRIGHT_RANK = 1 ] || exec "$0"', TRAINER, seconds=30)
    assert "rank 1 failed first: it exited without calling World::join" in outcome.last_words


def test_a_rank_of_another_job_or_a_second_with_one_number_is_turned_away():
    job = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with Job(TRAINER, FOR_EVER, RANK=0, **job) as first:
        assert 'this is job "other"' in run(TRAINER, RANK=1, PIPEWRIGHT_JOB_ID="other", **job).err
        with Job(TRAINER, FOR_EVER, RANK=1, **job):
            first.await_output("loss")
            assert "has that place" in run(TRAINER, RANK=1, **job).err
            assert first.process.poll() is None
