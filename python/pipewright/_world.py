import contextlib
import functools
import json
import os
import socket
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from torch import distributed

from pipewright import _C
from pipewright._error import Error


@contextlib.contextmanager
def _on_a_port_of_its_own() -> Iterator[None]:
    """torch.distributed has taken MASTER_PORT if it came first, as it does in a Trainer's arguments.

    Under torchrun the launcher serves that port, and the two share it.
    """
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if (
        "MASTER_PORT" not in os.environ
        or is_shared
        or not (distributed.is_available() and distributed.is_initialized())
    ):
        yield
        return
    store = distributed.distributed_c10d._get_default_store()
    if distributed.get_rank() == 0:
        with socket.create_server(("", 0)) as probe:
            port = probe.getsockname()[1]
        store.set("pipewright/port", str(port))
    before = dict(os.environ)
    os.environ["MASTER_PORT"] = store.get("pipewright/port").decode()
    # Accelerate sets this to 1 where the launcher has not set it, and the engine can do without it.
    if before.get("LOCAL_WORLD_SIZE") == "1":
        del os.environ["LOCAL_WORLD_SIZE"]
    try:
        yield
    finally:
        os.environ.update(before)


class World(_C.World):
    """The processes of one job."""

    def __init__(self) -> None:
        raise TypeError("a World is not constructed. Call World.join().")

    @staticmethod
    @functools.cache
    def join() -> "World":
        """A world of one unless a launcher started this process. Every call gives the same world."""
        world = World.__new__(World)
        with _on_a_port_of_its_own():
            _C.World.__init__(world)
        sys.excepthook = functools.partial(_on_uncaught, world.rank(), sys.excepthook)
        return world


def warn(message: str) -> None:
    """For what all ranks notice alike, so only rank 0 says it."""
    if World.join().rank() == 0:
        warnings.warn(f"Pipewright: {message}", stacklevel=2)


def on_rank_0(work: Callable[[], Any]) -> Any:
    """Gives every rank what `work` returns on rank 0, through JSON, or raises on all of them. It is collective."""
    world, outcome, cause = World.join(), {}, None
    try:
        outcome["result"] = work() if world.rank() == 0 else None
    except Exception as exception:
        outcome["failure"], cause = str(exception) or repr(exception), exception
    outcome = json.loads(world.all_gather(json.dumps(outcome))[0])
    if "failure" in outcome:
        error = Error(f"rank 0: {outcome['failure']}")
        error.rank = 0
        raise error from cause
    return outcome["result"]


def _on_uncaught(
    rank: int,
    earlier: Callable[..., object],
    kind: type[BaseException],
    exception: BaseException,
    trace: TracebackType | None,
) -> None:
    """Publishes the failure. Only the rank that is at fault prints a traceback."""
    culprit = exception.rank if isinstance(exception, Error) else None
    if culprit in (None, rank):
        earlier(kind, exception, trace)
    if culprit is None:
        fault = (
            str(exception)
            if isinstance(exception, Error)
            else "".join(traceback.format_exception_only(exception)).strip()
        )
    else:
        fault = str(exception).partition(": ")[2]
    fault = fault.encode(errors="replace").decode()
    if not _C.report_failure(rank if culprit is None else culprit, fault) and culprit not in (None, rank):
        earlier(kind, exception, trace)
