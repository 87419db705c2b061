"""A rank that is killed, freezes or throws, in each phase of a job."""

import contextlib
import os
import random
import re

import pytest

from tests.jobs import FOR_EVER, PIPEWRIGHT, TRAINER, TWO_BY_TWO, Job, free_port, launchers, run, succeed

PHASES = ["rendezvous", "planning", "forward", "backward", "reducing", "saving"]
CAUSES = {"kill": "signal 9", "freeze": "no sign of life", "throw": "out of ink"}
HEARTBEAT = 2
QUICK = {"PIPEWRIGHT_HEARTBEAT_SECONDS": HEARTBEAT}


def expect_named(folder, victim, phase, fault, *more):
    flags = (f"--folder={folder}", f"--victim={victim}", f"--phase={phase}", f"--fault={fault}", *more)
    outcome = run(
        *launchers(4)["pipewright"], TRAINER, TWO_BY_TWO, FOR_EVER, *flags, **(QUICK if fault == "freeze" else {})
    )
    assert outcome.status != 0
    assert re.match(rf"pipewright: rank {victim} on \S+ failed first: .*{CAUSES[fault]}", outcome.last_words), (
        outcome.err
    )
    assert outcome.seconds_after_fault() < 5 + (HEARTBEAT if fault == "freeze" else 0)
    return outcome.last_words


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("phase", PHASES)
def test_a_fault_ends_every_rank_and_is_named(tmp_path, phase, fault):
    victim = (PHASES.index(phase) + list(CAUSES).index(fault)) % 4
    last_words = expect_named(tmp_path, victim, phase, fault)
    if fault == "throw" and phase in ("forward", "backward"):
        assert f"in the {phase} of microbatch 0" in last_words


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPEWRIGHT_FAULTS", "3"))))
def test_a_fault_at_a_random_moment(tmp_path, seed):
    draw = random.Random(seed)
    expect_named(tmp_path, draw.randrange(4), "any", draw.choice(list(CAUSES)), f"--delay_ms={draw.randrange(400)}")


def test_a_throw_before_the_rendezvous_shows_in_the_end_of_stderr():
    outcome = run(*launchers(2)["pipewright"], TRAINER, "--victim=1", "--phase=start", "--fault=throw")
    assert re.match(r"pipewright: rank 1 .*signal 6.*out of ink", outcome.last_words, re.DOTALL)


def test_a_rank_that_is_busy_for_longer_than_a_heartbeat_is_left_alone():
    succeed(*launchers(2)["pipewright"], TRAINER, "--victim=1", "--phase=logging", "--fault=sleep", **QUICK)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_name_the_rank_with_no_launcher_to_help(victim, fault):
    job = {"WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **QUICK}
    command = (TRAINER, TWO_BY_TWO, FOR_EVER, f"--victim={victim}", "--phase=forward", f"--fault={fault}")
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Job(*command, RANK=rank, LOCAL_RANK=rank, **job)) for rank in range(4)]
        del ranks[victim]
        for survivor in (rank.finish(30) for rank in ranks):
            assert survivor.status == 1
            assert survivor.last_words.startswith(f"pipewright: rank {victim} "), survivor.err


def test_killed_five_times_and_restarted_it_ends_with_the_same_weights(tmp_path):
    def weights(name, *fault):
        trainer = (TRAINER, TWO_BY_TWO, "--steps=200", f"--folder={tmp_path / name}", *fault)
        outcome = succeed(*launchers(4)["pipewright"], "--max-restarts=5", *trainer)
        succeed(PIPEWRIGHT, "checkpoint", "export", tmp_path / name, "--output", tmp_path / "weights")
        return outcome.out.count("fault at"), (tmp_path / "weights").read_bytes()

    _, left_alone = weights("calm")
    assert weights("killed", "--victim=3", "--phase=any", "--fault=kill", "--delay_ms=150", "--faulty_starts=5") == (
        5,
        left_alone,
    )
