"""Ranks that are forked from one process, which has imported PyTorch and transformers once for all of them."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.jobs import free_port

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pipewright", "torch._dynamo", "tests.python.on_ranks.architectures"])


def _as_rank(variables, log, function, arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.setpgid(0, 0)
    function(*arguments)


def run_pytest(*arguments):
    sys.exit(pytest.main(list(arguments)))


class Forks(contextlib.AbstractContextManager):
    """Each rank calls `function`, and leads a process group of its own, as under torchrun."""

    def __init__(self, ranks, function, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        job = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = [
            CONTEXT.Process(target=_as_rank, args=(job | {"RANK": i, "LOCAL_RANK": i}, self._log, function, arguments))
            for i in range(ranks)
        ]
        for rank in self.ranks:
            rank.start()

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()

    def succeed(self, seconds=120):
        deadline = time.monotonic() + seconds
        for rank in self.ranks:
            rank.join(deadline - time.monotonic())
        assert [rank.exitcode for rank in self.ranks] == [0] * len(self.ranks), self.output
        return self.output
