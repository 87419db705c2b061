"""Ranks the peer's settings without running them, so that tuning need only try the promising ones.

Each piece is timed alone. The peer's own order of actions is then played through with those times, for the cuts that
balance the ranks best. Communication and the peer's overheads are left out: the trials find those.
"""

import collections
import heapq
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

from bench.race import RANKS
from bench.race.pipeline import LAYOUTS, Settings, split
from bench.race.task import Task, Values, as_values, wait_for_device

SIMULATED_CUTS = 100


class Cost(NamedTuple):
    forward: float
    backward_input: float
    backward_weight: float
    repeated: float = 0  # the part of backward_input that a split backward does again for the weights


class Action(NamedTuple):
    """A stage takes its microbatches in order, so an action needs no number."""

    stage: int
    kind: str  # F is forward; B is backward, which I (inputs) and W (weights) do in two parts


class Forecast(NamedTuple):
    seconds: float
    settings: Settings


def _timed[T](work: Callable[[], T]) -> tuple[float, T]:
    wait_for_device()
    begin = time.perf_counter()
    result = work()
    wait_for_device()
    return time.perf_counter() - begin, result


def _time_piece(piece: Callable[..., torch.Tensor | Values], inputs: Values, *, splits: bool = True) -> Cost:
    def sample() -> tuple[float, float, float]:
        forward, outputs = _timed(lambda: piece(*inputs))
        roots = [output for output in as_values(outputs) if output.requires_grad]
        seeds = [torch.randn_like(root) for root in roots]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        to_inputs = _timed(lambda: torch.autograd.grad(roots, leaves, seeds, retain_graph=True))[0] if leaves else 0
        return forward, to_inputs, _timed(lambda: torch.autograd.backward(roots, seeds))[0]

    forward, to_inputs, backward = map(min, sample(), sample())
    return Cost(forward, to_inputs, max(backward - to_inputs, 0), 0 if splits else to_inputs)


def time_pieces(task: Task) -> list[Cost]:
    """Pieces of one type and shape are timed once. The loss counts towards the last."""
    known: dict[tuple[object, ...], Cost] = {}
    costs = []
    values = task.inputs
    for piece in task.pieces[:-1]:
        signature = (type(piece), *(tensor.shape for tensor in (*values, *piece.parameters())))
        if signature not in known:
            # oneDNN's recurrent kernel computes all its gradients, whichever are asked for.
            splits = not any(isinstance(module, nn.RNNBase) for module in piece.modules())
            known[signature] = _time_piece(piece, values, splits=splits)
        costs.append(known[signature])
        values = tuple(value.detach().requires_grad_(value.requires_grad) for value in as_values(piece(*values)))
    return [*costs, _time_piece(lambda *inputs: task.loss(task.pieces[-1](*inputs), task.labels), values)]


def action_orders(schedule: str, stages: int, microbatches: int) -> list[list[Action]]:
    """What each rank computes, in order."""
    return [
        [
            Action(part.stage_index, part.computation_type.value)
            for action in order
            if action is not None
            for part in action.sub_actions or [action]
            if part.microbatch_index is not None
        ]
        for order in get_schedule_ops(schedule, RANKS, microbatches, stages // RANKS)
    ]


def simulate(orders: Sequence[Sequence[Action]], stages: Sequence[Cost]) -> float:
    """The length of a step, if each action starts once its rank is free and its input is there."""
    pending = [collections.deque(order) for order in orders]
    clocks = [0.0] * len(orders)
    # By stage and direction, the arrival times of inputs not yet used. The first and the last stage feed themselves.
    arrivals: dict[tuple[int, int], collections.deque[float]] = collections.defaultdict(collections.deque)

    def advance(rank: int) -> bool:
        if not pending[rank]:
            return False
        stage, kind = pending[rank][0]
        direction = {"F": 1, "I": -1, "B": -1, "W": 0}[kind]
        if direction and 0 <= stage - direction < len(stages):
            if not arrivals[stage, direction]:
                return False
            clocks[rank] = max(clocks[rank], arrivals[stage, direction].popleft())
        forward, to_inputs, to_weights, repeated = stages[stage]
        if stage == 0:  # nobody needs its input's gradient, so the peer leaves everything to W
            to_inputs, to_weights, repeated = 0, to_inputs + to_weights, 0
        clocks[rank] += {"F": forward, "I": to_inputs, "W": to_weights + repeated, "B": to_inputs + to_weights}[kind]
        arrivals[stage + direction, direction].append(clocks[rank])
        pending[rank].popleft()
        return True

    while any(advance(rank) for rank in range(len(orders))):
        pass
    assert not any(pending), "the schedule deadlocks"
    return max(clocks)


def _balanced_cuts(costs: Sequence[Cost], ranks: Sequence[int], microbatches: int) -> list[tuple[int, ...]]:
    before = [0.0, *itertools.accumulate(cost.forward + cost.backward_input + cost.backward_weight for cost in costs)]

    def rough_seconds(cuts: tuple[int, ...]) -> float:
        """The busiest rank's work, and the longest stage for a bubble."""
        stages = [before[end] - before[begin] for begin, end in itertools.pairwise((0, *cuts, len(costs)))]
        loads = [0.0] * RANKS
        for rank, seconds in zip(ranks, stages, strict=True):
            loads[rank] += seconds
        return microbatches * max(loads) + max(stages)

    return heapq.nsmallest(SIMULATED_CUTS, itertools.combinations(range(1, len(costs)), len(ranks) - 1), rough_seconds)


def forecast(task: Task, microbatch_counts: Sequence[int]) -> list[Forecast]:
    """The fastest first."""
    forecasts = []
    for microbatches in microbatch_counts:
        costs = time_pieces(task.part(0, microbatches))
        for schedule, ranks in LAYOUTS:
            try:
                orders = action_orders(schedule, len(ranks), microbatches)
            except ValueError:  # the schedule does not take this number of microbatches
                continue
            for cuts in _balanced_cuts(costs, ranks, microbatches):
                stages = [Cost(*map(sum, zip(*pieces, strict=True))) for pieces in split(costs, cuts)]
                forecasts.append(Forecast(simulate(orders, stages), Settings(schedule, ranks, cuts, microbatches)))
    return sorted(forecasts, key=lambda item: item.seconds)
