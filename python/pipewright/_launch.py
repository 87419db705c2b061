"""Starts ranks from a running program or a notebook."""

import contextlib
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import cloudpickle

from pipewright import _C
from pipewright._error import Error
from pipewright._world import World

T = TypeVar("T")

# The search path comes first, since the function and this package may both need it.
_RANK = """
import pickle, sys
sys.path[:] = pickle.load(open(sys.argv[1] + "/path", "rb"))
from pipewright._launch import _serve
_serve()
"""


class RankTracebackError(Exception):
    """The traceback that an exception had on its rank."""


def launch(function: Callable[[], T], ranks: int, *, max_restarts: int = 0, grace_seconds: float = 5) -> list[T]:
    """Runs `function` on `ranks` new processes, which are spawned, never forked. Returns its results, by rank.

    The function and what it refers to are pickled. If a rank fails, this raises the first one's own exception.
    After an interrupt, the ranks have `grace_seconds` to end.
    """
    with tempfile.TemporaryDirectory(prefix="pipewright-") as name:
        folder = Path(name)
        (folder / "path").write_bytes(pickle.dumps(sys.path))
        (folder / "function").write_bytes(cloudpickle.dumps(function))
        failure = _C.run_launcher(ranks, [sys.executable, "-u", "-c", _RANK, name], max_restarts, grace_seconds)
        if failure is None:
            return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]
        rank, message = failure
        try:
            pickled, trace = pickle.loads((folder / f"exception-{rank}").read_bytes())
            exception = pickle.loads(pickled)
        except Exception:  # it crashed, or its exception cannot leave it
            exception = Error(message)
            exception.rank = rank
            raise exception from None
        raise exception from RankTracebackError(f"on rank {rank}:\n{trace}")


def _serve() -> None:
    folder = Path(sys.argv[1])
    rank = World.join().rank()
    (folder / f"exception-{rank}").unlink(missing_ok=True)
    try:
        result = cloudpickle.dumps(pickle.loads((folder / "function").read_bytes())())
    except SystemExit as stop:
        if stop.code:
            raise
        result = pickle.dumps(None)
    except Exception as exception:
        with contextlib.suppress(Exception):
            (folder / f"exception-{rank}").write_bytes(
                pickle.dumps((cloudpickle.dumps(exception), traceback.format_exc()))
            )
        raise
    (folder / f"result-{rank}").write_bytes(result)
