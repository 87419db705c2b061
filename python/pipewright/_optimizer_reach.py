"""Whether an optimizer's update of one parameter depends on the others.

Two miniatures of the optimizer, with its class and its options, take the same steps on small parameters. One sees the
gradients of all of them, as one process does, and the other those of every second, as a partition does.
"""

import contextlib
import copy
import io
import random
import warnings
from typing import Any

import torch
from torch import Tensor, nn, optim

from pipewright._state_dict import parameters_of, with_wrapped

_PARAMETERS_A_GROUP = 4
_LONGEST_AXIS = 4
# An estimate of the step size, such as Prodigy's, takes some steps to move.
_STEPS = 12


def _shrunk(tensor: Tensor) -> list[int]:
    return [min(size, _LONGEST_AXIS) for size in tensor.shape]


def _miniature(optimizer: optim.Optimizer) -> optim.Optimizer:
    """The copy has no state, and none of the program's hooks."""
    draws = torch.Generator().manual_seed(0)
    copies: dict[int, Any] = {}
    for parameter in parameters_of(optimizer):
        copies[id(parameter)] = nn.Parameter(torch.randn(_shrunk(parameter), generator=draws, dtype=torch.float32))
    originals = with_wrapped(optimizer)
    for one in originals:
        copies[id(one)] = type(one).__new__(type(one))
        if hasattr(one, "state"):
            copies[id(one.state)] = type(one.state)(dict) if hasattr(one.state, "default_factory") else {}
    for one in originals:
        for name, value in vars(one).items():
            # A scheduler wraps `step` in a function that calls the original optimizer.
            if name != "step":
                is_hooks = name.startswith("_optimizer_") and name.endswith("_hooks")
                vars(copies[id(one)])[name] = type(value)() if is_hooks else copy.deepcopy(value, copies)
    miniature: optim.Optimizer = copies[id(optimizer)]
    for group in miniature.param_groups:
        del group["params"][_PARAMETERS_A_GROUP:]
        # A warm-up starts from a rate of zero.
        if group.get("lr") == 0:
            group["lr"] = group.get("initial_lr", 1e-3)
        for option in ("fused", "capturable"):
            if group.get(option):
                group[option] = False
    return miniature


def _trained(optimizer: optim.Optimizer, stride: int, *, is_sparse: bool) -> list[Tensor]:
    """Returns how every second parameter has changed, if every `stride`-th gets gradients."""
    miniature = _miniature(optimizer)
    parameters = parameters_of(miniature)
    before = [parameter.detach().clone() for parameter in parameters]
    draws = torch.Generator().manual_seed(1)
    directions = [torch.randn(parameter.shape, generator=draws, dtype=torch.float32) for parameter in parameters]
    for _ in range(_STEPS):
        for place, parameter in enumerate(parameters):
            # The sizes vary widely, so that any limit on the norm is met in some steps and not in others.
            size = 10 ** torch.empty(()).uniform_(-2, 3, generator=draws).item()
            gradient = size * (directions[place] + torch.randn_like(parameter) / 4)
            parameter.grad = None if place % stride else gradient.to_sparse() if is_sparse else gradient
        miniature.step()
    return [parameter.detach() - old for parameter, old in zip(parameters[::2], before[::2], strict=True)]


def reaches_across_parameters(optimizer: optim.Optimizer, *, is_sparse: bool) -> bool:
    """An optimizer that cannot run in miniature counts as one that does."""
    python_draws = random.getstate()
    changes = []
    try:
        for stride in (1, 2):
            with (
                torch.random.fork_rng(devices=[]),
                warnings.catch_warnings(),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                warnings.simplefilter("ignore")
                torch.default_generator.manual_seed(2)
                random.seed(2)
                changes.append(_trained(optimizer, stride, is_sparse=is_sparse))
    except Exception:
        return True
    finally:
        random.setstate(python_draws)
    return not all(torch.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True) for a, b in zip(*changes, strict=True))
