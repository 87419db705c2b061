"""A Slurm cluster of one node, on the loopback of a network namespace. It needs slurm-wlm and munge."""

import contextlib
import os
import socket
import sys

import pytest

from tests.jobs import ROOT, TRAINER, Job, eventually, run, succeed

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MpiDefault=none
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    # Unlike that for version 2, this plugin leaves the machine's control groups alone while nothing uses it.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    name = f"pipewright-{os.getpid()}"
    inside = ("ip", "netns", "exec", name, "env", f"SLURM_CONF={folder}/slurm.conf")
    with contextlib.ExitStack() as stack:
        succeed("ip", "netns", "add", name)
        stack.callback(succeed, "ip", "netns", "delete", name)
        succeed(*inside, "ip", "link", "set", "lo", "up")
        # Without a second address, getaddrinfo takes the machine for one that has no IPv4.
        succeed(*inside, "ip", "address", "add", "192.0.2.1/32", "dev", "lo")
        files = (
            f"--{flag}={folder}/munge.{kind}"
            for flag, kind in (("socket", "socket"), ("key-file", "key"), ("pid-file", "pid"), ("seed-file", "seed"))
        )
        stack.enter_context(Job("munged", "--foreground", "--force", *files))
        eventually((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            job = stack.enter_context(Job(*inside, daemon, "-D"))
            stack.callback(job.process.wait, 30)
            stack.callback(job.process.terminate)
        eventually(lambda: run(*inside, "sinfo", "--noheader", "--format=%t").out == "idle\n")
        yield inside


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_gives_the_losses_of_one_process(cluster, mpi):
    outcome = succeed(*cluster, "srun", "--ntasks=4", f"--mpi={mpi}", TRAINER)
    assert outcome.out.count("pid") == 4
    assert outcome.losses == pytest.approx(succeed(TRAINER).losses, abs=1e-4)


def test_in_a_batch_script_it_runs_alone(cluster, tmp_path):
    succeed(*cluster, "sbatch", "--ntasks=4", "--wait", f"--output={tmp_path}/log", f"--wrap={TRAINER}")
    assert "SLURM_NTASKS=4 is inherited" in (tmp_path / "log").read_text()
    assert "step 3 loss" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("fault", ["throw", "kill"])
def test_a_fault_ends_every_task_and_is_named(cluster, fault):
    outcome = run(*cluster, "srun", "--ntasks=4", TRAINER, "--victim=2", "--phase=logging", f"--fault={fault}")
    assert outcome.status != 0
    assert outcome.last_words.startswith("pipewright: rank 2 on")
    assert outcome.seconds_after_fault() < 5


def test_sigterm_to_every_process_of_a_step_ends_with_a_checkpoint(cluster, tmp_path):
    program = (sys.executable, ROOT / "tests/python/long_run.py", "until_stopped", tmp_path)
    with Job(*cluster, "srun", "--ntasks=2", "--job-name=long", *program) as job:
        job.await_output("training")
        succeed(*cluster, "scancel", "--signal=TERM", "--name=long")
        outcome = job.finish()
    assert "saved" in outcome.out, outcome.err
    assert (tmp_path / "checkpoint-000001").exists()
