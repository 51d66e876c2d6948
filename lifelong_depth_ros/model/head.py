"""The light head: each environment's own layers on a transformer's features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.model.backbones import Backbone
from lifelong_depth_ros.model.base import Head

HEAD_WIDTH, MIXERS, UPSCALE = 96, 4, 4


class Mixer(nn.Module):
    """Mixes each position with its neighbours and with the whole image."""

    def __init__(self) -> None:
        super().__init__()
        self.context = nn.Linear(HEAD_WIDTH, HEAD_WIDTH)
        self.neighbours = nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 3, padding=1)
        self.out = nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 3, padding=1)

    def forward(self, grid: Tensor) -> Tensor:
        mixed = functional.layer_norm(grid, (HEAD_WIDTH,))
        mixed = mixed + self.context(functional.gelu(mixed).mean((1, 2), keepdim=True))
        mixed = self.out(functional.gelu(self.neighbours(mixed.permute(0, 3, 1, 2))))
        result: Tensor = grid + mixed.permute(0, 2, 3, 1)
        return result


def _geometry(rays: Tensor) -> Tensor:
    """Level ground has a log depth that is linear in log(y/z); asinh is that, finite at zero."""
    across, down, log_focal = rays.unbind(1)
    asinh = (20 * down + (400 * down * down + 1).sqrt()).log()
    return torch.stack([3 * across, 6 * asinh, 3 * log_focal], -1)


class LightHead(Head):
    log_scale: Tensor
    dropout = 0.0  # the share of feature channels, and of patches, that training hides

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.patch = nn.Linear(len(backbone.taps) * backbone.width, HEAD_WIDTH)
        self.ray = nn.Linear(3, HEAD_WIDTH)
        self.mixers = nn.Sequential(*(Mixer() for _ in range(MIXERS)))
        self.out = nn.Linear(HEAD_WIDTH, 3 * UPSCALE**2)
        self.out.weight.data *= 0.1
        self.out.bias.data.zero_()
        self.register_buffer("log_scale", torch.zeros(1))

    def start_at(self, median_m: float, log_focal: float, top_ray: float) -> None:
        super().start_at(median_m, log_focal, top_ray)
        self.log_scale.fill_(math.log(median_m) - log_focal)

    def forward(
        self, features: Tensor, rays: Tensor, with_sigma: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch, _, rows, columns = rays.shape
        grid = self.patch(features).reshape(batch, rows, columns, HEAD_WIDTH)
        if self.training and self.dropout:
            grid = grid * functional.dropout(torch.ones_like(grid[:, :1, :1]), self.dropout)
            grid = grid * (torch.rand_like(grid[..., :1]) > self.dropout)
        grid = self.mixers(grid + self.ray(_geometry(rays)))
        maps = functional.pixel_shuffle(self.out(grid).permute(0, 3, 1, 2), UPSCALE).float()
        # The same picture through a longer lens shows things that are farther away.
        log_depth = maps[:, 0] + self.log_scale + rays[:, 2, :1, :1]
        return log_depth, maps[:, 1] - 2, maps[:, 2] + 2

    def depth_and_s(self, features: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        log_depth, log_sigma, _ = self(features, rays)
        return log_depth.exp(), 2 * (log_sigma + log_depth - self.median_m.log()) - math.log(2)
