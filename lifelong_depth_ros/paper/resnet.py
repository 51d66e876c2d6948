"""The network of Lifelong-MonoDepth (Hu et al., 2023): ResNet-34, feature fusion, two branches."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.model.backbones import RESNET34, Backbone
from lifelong_depth_ros.model.base import Encoder, Head

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # channels, blocks
FUSED = 64
NEAREST_M = 0.05
UNLIMITED_RAY = -1e3


def convolve_5x5(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 5, padding=2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, grid: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(grid)).relu()))
        return functional.relu(change + self.downsample(grid))


class Trunk(nn.Module):
    """ResNet-34 without its classifier, under the names that its weights are published with."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        inputs = 64
        for number, (channels, count) in enumerate(STAGES, 1):
            blocks = (Residual(channels if index else inputs, channels) for index in range(count))
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
            inputs = channels

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = [functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)]
        for number in range(1, len(STAGES) + 1):
            stages.append(self.get_submodule(f"layer{number}")(stages[-1]))
        return stages[1:]


class Stage(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, channels // 16, 1, bias=False)
        self.excite = nn.Conv2d(channels // 16, channels, 1, bias=False)
        self.reduce = convolve_5x5(channels, FUSED // len(STAGES))

    def forward(self, grid: Tensor, size: list[int]) -> Tensor:
        gate = self.excite(self.squeeze(grid.mean((2, 3), keepdim=True)).relu()).sigmoid()
        reduced = self.reduce(grid * gate)
        resized: Tensor = functional.interpolate(reduced, size, mode="bilinear", align_corners=True)
        return resized


class PaperEncoder(Encoder):
    """Its features are (B, 64, H / 2, W / 2)."""

    def __init__(self, backbone: Backbone = RESNET34) -> None:
        super().__init__()
        self.trunk = Trunk()
        self.stages = nn.ModuleList(Stage(channels) for channels, _ in STAGES)
        self.mix = convolve_5x5(FUSED, FUSED)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        grids = self.trunk(self.normalise(images))
        size = [2 * side for side in grids[0].shape[2:]]
        fused = [stage(grid, size) for stage, grid in zip(self.stages, grids, strict=True)]
        return self.mix(torch.cat(fused, 1)), grids[-1].mean((2, 3))

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        self.trunk.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})


def _at_input_size(output: Tensor) -> Tensor:
    size = [2 * side for side in output.shape[2:]]
    resized: Tensor = functional.interpolate(
        output.float(), size, mode="bilinear", align_corners=True
    )
    return resized[:, 0]


class ToOneChannel(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(FUSED, 1, 5, padding=2)

    def forward(self, grid: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(grid)
        # Vector units take as long for one channel as for five, so each kernel row gets its own.
        rows = functional.conv2d(grid, self.weight.transpose(0, 2), padding=2)
        shifted = [rows[:, row : row + 1, row : row + grid.shape[2]] for row in range(5)]
        assert self.bias is not None
        return sum(shifted, self.bias)


class PaperHead(Head):
    """The paper's head. Buffers, not parameters, make it follow the lens and leave out the sky."""

    log_focal: Tensor
    follows_focal: Tensor  # 0 for imported heads whose lens is not known
    top_ray: Tensor

    def __init__(self, backbone: Backbone = RESNET34) -> None:
        super().__init__()
        self.depth, self.uncertainty = (
            convolve_5x5(FUSED, FUSED).append(ToOneChannel()) for _ in range(2)
        )
        self.register_buffer("log_focal", torch.zeros(1))
        self.register_buffer("follows_focal", torch.zeros(1))
        self.register_buffer("top_ray", torch.full((1,), UNLIMITED_RAY))

    def start_at(self, median_m: float, log_focal: float, top_ray: float) -> None:
        super().start_at(median_m, log_focal, top_ray)
        self.log_focal.fill_(log_focal)
        self.follows_focal.fill_(1)
        self.top_ray.fill_(max(top_ray, UNLIMITED_RAY))

    def start_near_median(self) -> None:
        """Saves the many steps that a new head would spend on climbing from zero metres."""
        nn.init.constant_(self.depth.get_parameter("3.bias"), float(self.median_m))
        nn.init.constant_(self.uncertainty.get_parameter("3.bias"), -2.0)

    def _metres(self, features: Tensor, rays: Tensor) -> Tensor:
        lens = ((rays[:, 2, :1, :1] - self.log_focal) * self.follows_focal).exp()
        return _at_input_size(self.depth(features)) * lens

    def depth_and_s(self, features: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        return self._metres(features, rays), _at_input_size(self.uncertainty(features))

    def forward(
        self, features: Tensor, rays: Tensor, with_sigma: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_depth = self._metres(features, rays).clamp(min=NEAREST_M).log()
        s = _at_input_size(self.uncertainty(features)) if with_sigma else 0 * log_depth
        log_sigma = self.median_m.log() + (s + math.log(2)) / 2 - log_depth
        return log_depth, log_sigma, ((rays[:, 1] - self.top_ray) * 500).clamp(-10, 10)
