"""models/unet.cc, operator for operator, as the chain of pieces that a hand-cut pipeline needs.

Parameters are made and initialised in the same order, so one seed gives both the same weights. Each piece takes the
features, and then the skips that are still to be merged, the coarsest first.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        )

    def forward(self, x: Tensor, *skips: Tensor) -> tuple[Tensor, ...]:
        return self.layers(x), *skips


class Down(Convolution):
    def forward(self, x: Tensor, *skips: Tensor) -> tuple[Tensor, ...]:
        return self.layers(functional.max_pool2d(x, 2)), x, *skips


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2)

    def forward(self, x: Tensor, skip: Tensor, *skips: Tensor) -> tuple[Tensor, ...]:
        return torch.cat([skip, self.upsample(x, skip.shape)], dim=1), *skips


def make_pieces(channels: int, classes: int, width: int, depth: int) -> list[nn.Module]:
    pieces: list[nn.Module] = [Convolution(channels, width), Convolution(width, width)]
    head = nn.Conv2d(width, classes, 1)
    widths = [width << level for level in range(depth)]
    for fine in widths:
        pieces += [Down(fine, 2 * fine), Convolution(2 * fine, 2 * fine)]
    for fine in reversed(widths):
        pieces += [Upsample(fine), Convolution(2 * fine, fine), Convolution(fine, fine)]
    return [*pieces, head]
