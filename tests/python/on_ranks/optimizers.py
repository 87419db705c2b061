"""Optimizers that keep their state in the ways that published ones do."""

import collections
import copy

import numpy
import torch
from torch import optim

Sizes = collections.namedtuple("Sizes", "whole")


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                yield group, parameter, optimizer.state[parameter]


class WideMomentum(optim.Optimizer):
    """Its momentum is fp32, whatever the parameters are."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "dtype": torch.float32})

    @torch.no_grad()
    def step(self):
        for group, parameter, state in stepped(self):
            momentum = state.setdefault("momentum", torch.zeros_like(parameter, dtype=group["dtype"]))
            parameter.sub_(momentum.mul_(0.9).add_(parameter.grad) * group["lr"])


class Nested(optim.Optimizer):
    """Its state has tensors of other shapes and dtypes, in containers of several kinds."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.05), "betas": (0.5, 0.25)})

    @torch.no_grad()
    def step(self):
        for group, parameter, state in stepped(self):
            flat = parameter.grad.flatten()
            if not state:
                state["history"] = collections.deque(maxlen=2)
                state["factors"] = {(0, "rows"): [torch.zeros_like(flat[::2])], "mode": "sum"}
                state["counts"] = (torch.zeros(2, dtype=torch.int64), numpy.zeros(3))
                state["spectrum"] = torch.zeros_like(flat, dtype=torch.complex128)
            state["history"].append(flat.clone())
            rows = state["factors"][0, "rows"][0].mul_(group["betas"][0]).add_(flat[::2])
            state["counts"][0].bitwise_xor_(state["counts"][0] + 1)
            state["counts"][1][:] += 1
            state["spectrum"] += torch.fft.fft(flat)
            change = sum(state["history"]) + getattr(rows, state["factors"]["mode"])() + state["spectrum"].imag
            parameter.sub_(group["lr"] * change.view_as(parameter) / (state["counts"][0][0] + state["counts"][1][0]))


class Wrapper(optim.Optimizer):
    """Like Lookahead, it has no state of its own, and hands state_dict() on."""

    def __init__(self, parameters):
        self._base = optim.SGD(parameters, 0.1, momentum=0.9)
        self.param_groups, self.defaults, self.state = self._base.param_groups, self._base.defaults, {}

    @torch.no_grad()
    def step(self):
        self._base.step()
        for _, parameter, state in stepped(self._base):
            parameter.copy_(state.setdefault("slow", parameter.clone()).lerp_(parameter, 0.5))

    def state_dict(self):
        return self._base.state_dict()

    def load_state_dict(self, saved):
        self._base.load_state_dict(copy.deepcopy(saved))
        self.param_groups = self._base.param_groups


class Counting(optim.SGD):
    """It keeps a count in an attribute, which only its state_dict() gives out."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1, momentum=0.9)
        self.count = torch.zeros(1)

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count.item()
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]
        super().load_state_dict(saved)


class Adaptive(optim.Optimizer):
    """Like Prodigy, it gathers a statistic over all the parameters that it sees, and keeps that in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "total": 0.0})

    @torch.no_grad()
    def step(self):
        for group, parameter, _ in stepped(self):
            group["total"] += parameter.grad.square().sum().item()
            parameter.sub_(group["lr"] * parameter.grad / group["total"] ** 0.5)


class Opaque(Wrapper):
    """Its state_dict() has a form of its own."""

    def state_dict(self):
        return {"base": self._base.state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved["base"])


class Forgetful(optim.Optimizer):
    """Like SAM, it has state beside that of the optimizer inside, and leaves state_dict() as it is."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self._base = optim.SGD(self.param_groups, momentum=0.9)

    @torch.no_grad()
    def step(self):
        for _, parameter, state in stepped(self):
            if not state:
                state["seen"] = collections.defaultdict(float)
                state["sizes"] = Sizes(parameter.shape)
            state["seen"][len(state["seen"])] += 1
            parameter.grad /= len(state["seen"]) + state["sizes"].whole.numel() / 100
        self._base.step()


class Sharing(optim.Optimizer):
    """Its state is the very dict of the optimizer inside."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self._base = optim.SGD(self.param_groups, momentum=0.9)
        self.state = self._base.state

    def step(self):
        self._base.step()
