"""Jobs in real processes, for the tests that are written in Python."""

import contextlib
import dataclasses
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("PIPEWRIGHT_BUILD", ROOT / "build/default")).resolve()
PIPEWRIGHT = BUILD / "bin/pipewright"
TRAINER = BUILD / "bin/launch_trainer"
TWO_BY_TWO = "--config=partitions=2,ddp=true,microbatches=2"
FOR_EVER = "--steps=1000000"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launchers(ranks):
    return {
        "pipewright": [PIPEWRIGHT, "launch", f"-n={ranks}"],
        "torchrun": [
            "torchrun",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            "--no-python",
        ],
        "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks],
    }


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the deadline passed"
        time.sleep(0.02)


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str
    ended: float

    @property
    def losses(self):
        return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", self.out, re.MULTILINE)]

    @property
    def last_words(self):
        return self.err[self.err.rindex("pipewright: ") :]

    def seconds_after_fault(self, faulty=None):
        return self.ended - float(re.search(r"fault at (\S+)", (faulty or self).out)[1])


class Job(contextlib.AbstractContextManager):
    def __init__(self, *command, **variables):
        self.folder = tempfile.TemporaryDirectory()
        self.out, self.err = Path(self.folder.name, "out"), Path(self.folder.name, "err")
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with self.out.open("a") as out, self.err.open("a") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=environment,
                process_group=0,
            )

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()

    @property
    def ranks(self):
        return re.findall(r"^pid (\d+)", self.out.read_text(), re.MULTILINE)

    def signal_group(self, signal):
        os.killpg(self.process.pid, signal)

    def await_output(self, text):
        eventually(lambda: text in self.out.read_text())

    def finish(self, seconds=120):
        """Waits for the job, and checks that it leaves no rank behind."""
        status = self.process.wait(seconds)
        ended = time.time()
        eventually(lambda: not any(map(is_running, self.ranks)), 5)
        return Outcome(status, self.out.read_text(), self.err.read_text(), ended)


def run(*command, seconds=120, **variables):
    with Job(*command, **variables) as job:
        return job.finish(seconds)


def succeed(*command, **options):
    outcome = run(*command, **options)
    assert outcome.status == 0, outcome.err
    return outcome
