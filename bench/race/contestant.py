"""A contestant's processes, seen from the race, which does all the measuring.

Rank N has two named pipes, `commands.N` and `replies.N`. It replies with its process id, and waits for an empty line
before it builds the model. From then on each command is a number of steps, and each reply is the last one's loss, or
`null` on a rank that has none. The first command is for no steps, so its reply only says that the model is built. A
rank exits when `commands.N` is closed.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.race import RANKS
from bench.race.workload import Workload

ROOT = Path(__file__).resolve().parents[2]
CONTESTANTS = ["pipewright", "pipelining", "ddp", "single", "compiled", "by_hand", "python", "fsdp2", "dtensor"]
SHARDED = ["fsdp2", "dtensor"]
IN_ONE_PROCESS = ["single", "compiled", "by_hand"]
OURS = ["pipewright", "python"]
REPLY_TIMEOUT_SECONDS = 900
EXIT_TIMEOUT_SECONDS = 10


class RaceError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Entry:
    """Who runs, and how.

    Pipewright's settings are its config's fields or, in capitals, environment variables. A peer's are
    `linear`, a member of onednn.LINEARS, and for `pipelining` the fields of a pipeline.Settings.
    """

    contestant: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ranks(self) -> int:
        alone = str(self.settings.get("partitions")) == "1" and "ddp" not in self.settings
        return 1 if self.contestant in IN_ONE_PROCESS or alone else RANKS

    def describe_settings(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.settings.items()).replace(", ", " ")

    def commands(self, workload: Workload, programs: Path, channel: Path) -> list[list[str]]:
        shared = [f"--channel={channel}", f"--workload={workload.to_json()}"]
        if self.contestant in OURS:
            launch = [str(programs / "pipewright"), "launch", "-n", str(self.ranks), "--"]
            config = ",".join(f"{key}={value}" for key, value in self.settings.items() if not key.isupper())
            in_python = [sys.executable, "-m", "bench.race.front_worker"]
            through_front = self.contestant == "python" or workload.from_transformers
            worker = in_python if through_front else [str(programs / "race_worker")]
            return [[*launch, *worker, *shared, f"--config={config}"]]
        worker = [sys.executable, "-m", "bench.race.worker", self.contestant, f"--settings={json.dumps(self.settings)}"]
        return [[*worker, *shared, f"--rank={rank}"] for rank in range(self.ranks)]


class Contestant:
    """Made by `start`. Between calls of `train` its ranks sleep on their pipes."""

    def __init__(
        self, entry: Entry, channel: Path, processes: list[subprocess.Popen[bytes]], pipes: dict[str, list[int]]
    ):
        self._entry = entry
        self._channel = channel
        self._processes = processes
        self._pipes = pipes
        self._pids: list[int] = self._receive()
        self.startup_bytes = self._memory("VmRSS")
        self._send("")
        self._send("0")
        self._receive()

    def train(self, steps: int) -> tuple[float, float]:
        """Returns the seconds a step took, until the last rank was done, and the last step's loss."""
        begin = time.perf_counter()
        self._send(str(steps))
        replies = self._receive()
        seconds = (time.perf_counter() - begin) / steps
        losses = [loss for loss in replies if loss is not None]
        if not losses:
            raise self._failure("has no finite loss")
        return seconds, statistics.fmean(losses)

    def peak_bytes(self) -> list[int]:
        return self._memory("VmHWM")

    def _memory(self, field: str) -> list[int]:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self._pids)
        return [1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) for status in statuses]

    def _send(self, line: str) -> None:
        for pipe in self._pipes["commands"]:
            os.write(pipe, f"{line}\n".encode())

    def _receive(self) -> list[Any]:
        deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
        for pipe in self._pipes["replies"]:
            while not select.select([pipe], [], [], 0.5)[0]:
                if any(process.poll() is not None for process in self._processes):
                    raise self._failure("exited early")
                if time.monotonic() > deadline:
                    raise self._failure(f"gave no answer in {REPLY_TIMEOUT_SECONDS} s")
        # A reply is one short write, so it arrives whole.
        return [json.loads(os.read(pipe, select.PIPE_BUF)) for pipe in self._pipes["replies"]]

    def _failure(self, what: str) -> RaceError:
        output = (self._channel / "output").read_text(errors="replace")
        return RaceError(f"{self._entry.contestant} ({self._entry.describe_settings()}) {what}. It printed:\n{output}")


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        try:
            process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def start(entry: Entry, workload: Workload, programs: Path) -> Iterator[Contestant]:
    with contextlib.ExitStack() as stack:
        channel = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pipewright-race-")))
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)  # runs after the pipes are closed, which asks the ranks to exit

        def open_pipe(name: str) -> int:
            os.mkfifo(channel / name)
            pipe = os.open(channel / name, os.O_RDWR)  # unlike a one-way open, this does not wait for the other end
            stack.callback(os.close, pipe)
            return pipe

        pipes = {kind: [open_pipe(f"{kind}.{rank}") for rank in range(entry.ranks)] for kind in ("commands", "replies")}
        threads = str(RANKS // entry.ranks)
        environment = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(channel / "inductor")  # so that every start compiles afresh
        environment |= {key: value for key, value in entry.settings.items() if key.isupper()}
        with (channel / "output").open("w") as output:
            for command in entry.commands(workload, programs, channel):
                if not os.access(command[0], os.X_OK):
                    raise RaceError(f"{command[0]} is missing. `make bench` builds it.")
                processes.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                    )
                )
        yield Contestant(entry, channel, processes, pipes)
