"""The DINOv2 encoders (Oquab et al., 2023)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.model.backbones import Backbone
from lifelong_depth_ros.model.base import Encoder

# The same in every size of DINOv2.
ATTENTION_WIDTH, PRETRAINED_GRID = 64, 37


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return functional.scaled_dot_product_attention(query, key, value)
    # OpenVINO fuses this form into one kernel; what the exporter makes of the above, only partly.
    return (query @ key.transpose(2, 3) * ATTENTION_WIDTH**-0.5).softmax(-1) @ value


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // ATTENTION_WIDTH
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.scale1: nn.Parameter | None = nn.Parameter(torch.ones(width))
        self.scale2: nn.Parameter | None = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        batch, count, width = tokens.shape
        qkv = self.qkv(self.norm1(tokens)).reshape(batch, count, 3 * self.heads, -1)
        attended = _attention(*qkv.transpose(1, 2).split(self.heads, 1))
        change = self.merge(attended.transpose(1, 2).reshape(batch, count, width))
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
    """Its features are (B, patches, taps * width), from the tapped blocks."""

    fixed_positions: Tensor | None

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, width = backbone, backbone.width
        self.embed = nn.Conv2d(3, width, backbone.stride, backbone.stride)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID**2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(backbone.depth))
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
            if index in self.backbone.taps:
                taps.append(functional.layer_norm(tokens[:, 1:], (self.backbone.width,), eps=1e-6))
        # The mean patch tells the kind of place; the class token, more the objects in it.
        return torch.cat(taps, -1), taps[-1].mean(1)

    def _positions(self, rows: int, columns: int) -> Tensor:
        grid = self.positions[:, 1:].reshape(1, PRETRAINED_GRID, PRETRAINED_GRID, -1)
        grid = functional.interpolate(grid.permute(0, 3, 1, 2), (rows, columns), mode="bicubic")
        return torch.cat([self.positions[:, :1], grid.flatten(2).transpose(1, 2)], 1)

    def specialise(self, size: tuple[int, int]) -> None:
        columns, rows = (side // self.backbone.stride for side in size)
        self.fixed_positions = self._positions(rows, columns).detach()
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
            for index in range(len(self.blocks)):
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
