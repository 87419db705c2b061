"""Low-rank adapters beside a frozen model's projections."""

from torch import Tensor, nn

ADAPTED = ("q_proj", "v_proj")


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        # With the usual zeros, `down` would have no gradient to compare in the first step.
        nn.init.normal_(self.up.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + self.up(self.down(x))
        return result


def add_adapters(net: nn.Module, rank: int) -> None:
    """Leaves only the adapters to be trained."""
    net.requires_grad_(False)
    for parent in list(net.modules()):
        for name, child in list(parent.named_children()):
            if name in ADAPTED and isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, rank))
