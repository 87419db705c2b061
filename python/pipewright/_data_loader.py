"""Keeps the workers of a DataLoader alive when a stop signal goes to a whole process group or job step.

PyTorch ends a worker on any SIGTERM, and then raises in the rank, which would have no time to save.
"""

import multiprocessing
import os
import signal
from typing import Any

from torch.utils.data._utils import signal_handling, worker

from pipewright import _C

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_stock_loop = worker._worker_loop
_stock_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]


def shield_workers() -> None:
    """Holds for the workers that start from now on, by any start method."""
    worker._worker_loop = _worker_loop


def _worker_loop(*arguments: Any, **keywords: Any) -> None:
    rank = multiprocessing.parent_process()
    assert rank is not None and rank.pid is not None
    rank_id = rank.pid

    def set_handlers() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        _stock_handlers()
        _C.leave_stop_signals_to(rank_id)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers
    # A worker leaves when its parent has gone. If that is a fork server, which the signal does end, it asks the rank.
    if os.getppid() != rank_id:
        vars(worker)["ManagerWatchdog"] = lambda: rank
    _stock_loop(*arguments, **keywords)
