"""DINOv2 ViT-S/14 (Oquab et al., 2023), and the light head that reads it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.model.base import Encoder, Head

WIDTH, ATTENTION_HEADS, BLOCKS, PATCH, PRETRAINED_GRID = 384, 6, 12, 14, 37
TAPPED_BLOCKS = (5, 8, 10, 11)
HEAD_WIDTH, MIXERS, UPSCALE = 96, 4, 4


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return functional.scaled_dot_product_attention(query, key, value)
    # OpenVINO fuses this form into one kernel; what the exporter makes of the above, only partly.
    return (query @ key.transpose(2, 3) * (WIDTH / ATTENTION_HEADS) ** -0.5).softmax(-1) @ value


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.scale1: nn.Parameter | None = nn.Parameter(torch.ones(WIDTH))
        self.scale2: nn.Parameter | None = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        batch, count, _ = tokens.shape
        qkv = self.qkv(self.norm1(tokens)).reshape(batch, count, 3 * ATTENTION_HEADS, -1)
        attended = _attention(*qkv.transpose(1, 2).split(ATTENTION_HEADS, 1))
        change = self.merge(attended.transpose(1, 2).reshape(batch, count, WIDTH))
        tokens = tokens + (change if self.scale1 is None else change * self.scale1)
        change = self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))
        result: Tensor = tokens + (change if self.scale2 is None else change * self.scale2)
        return result

    @torch.no_grad()
    def fold_scales(self) -> None:
        for layer, scale in ((self.merge, self.scale1), (self.fc2, self.scale2)):
            if scale is not None:
                layer.weight.mul_(scale[:, None])
                layer.bias.mul_(scale)
        self.scale1 = self.scale2 = None


class Dinov2(Encoder):
    """Its features are (B, patches, 4 * WIDTH), from four of its blocks."""

    fixed_positions: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID**2, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.register_buffer("fixed_positions", None, persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.embed(self.normalise(images))
        first = self.class_token.expand(len(patches), -1, -1)
        tokens = torch.cat([first, patches.flatten(2).transpose(1, 2)], 1)
        fixed = self.fixed_positions
        tokens = tokens + (self._positions(*patches.shape[2:]) if fixed is None else fixed)
        taps = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in TAPPED_BLOCKS:
                taps.append(functional.layer_norm(tokens[:, 1:], (WIDTH,), eps=1e-6))
        # The mean patch tells the kind of place; the class token, more the objects in it.
        return torch.cat(taps, -1), taps[-1].mean(1)

    def _positions(self, rows: int, columns: int) -> Tensor:
        grid = self.positions[:, 1:].reshape(1, PRETRAINED_GRID, PRETRAINED_GRID, WIDTH)
        grid = functional.interpolate(grid.permute(0, 3, 1, 2), (rows, columns), mode="bicubic")
        return torch.cat([self.positions[:, :1], grid.flatten(2).transpose(1, 2)], 1)

    def specialise(self, size: tuple[int, int]) -> None:
        self.fixed_positions = self._positions(size[1] // PATCH, size[0] // PATCH).detach()
        for block in self.modules():
            if isinstance(block, Block):
                block.fold_scales()

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        state = {
            "class_token": weights["embeddings.cls_token"],
            "positions": weights["embeddings.position_embeddings"],
        }
        layers = {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
        layers["merge"] = "attention.output.dense"
        for kind in ("weight", "bias"):
            state[f"embed.{kind}"] = weights[f"embeddings.patch_embeddings.projection.{kind}"]
            for index in range(BLOCKS):
                ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
                for our_name, their_name in layers.items():
                    state[f"{ours}.{our_name}.{kind}"] = weights[f"{theirs}.{their_name}.{kind}"]
                parts = (
                    f"{theirs}.attention.attention.{part}" for part in ("query", "key", "value")
                )
                state[f"{ours}.qkv.{kind}"] = torch.cat([weights[f"{p}.{kind}"] for p in parts])
                for number in "12":
                    state[f"{ours}.scale{number}"] = weights[
                        f"{theirs}.layer_scale{number}.lambda1"
                    ]
        self.load_state_dict(state)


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

    def __init__(self) -> None:
        super().__init__()
        self.patch = nn.Linear(len(TAPPED_BLOCKS) * WIDTH, HEAD_WIDTH)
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
