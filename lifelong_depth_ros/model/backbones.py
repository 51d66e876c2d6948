"""What is known about each backbone without importing torch."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.camera import Camera

DEFAULT_BACKBONE = "dinov2-small"
REFERENCE_FOCAL_PX = 200.0


@dataclass(frozen=True)
class Backbone:
    name: str
    repository: str
    revision: str
    stride: int  # input sides are multiples of this
    cell: int  # input pixels to one position of the head
    sharp_edges: bool  # the paper's outputs stay as the paper gives them
    pixels: tuple[int, int, int]  # input area at faster, default and finer quality
    unknown_distance: float  # a scene whose key is farther from every known view is unknown

    def pixels_for(self, quality: str) -> int:
        return self.pixels[{"faster": 0, "finer": 2}.get(quality, 1)]

    def input_size(self, size: tuple[int, int], pixels: int) -> tuple[int, int]:
        """The image's shape at about that area."""
        cells = pixels / self.stride**2
        rows = min(max(2, round(math.sqrt(cells * size[1] / size[0]))), round(cells / 2))
        return round(cells / rows) * self.stride, rows * self.stride


BACKBONES = {
    backbone.name: backbone
    for backbone in (
        Backbone(
            name=DEFAULT_BACKBONE,
            repository="facebook/dinov2-small",
            revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
            stride=14,
            cell=14,
            sharp_edges=True,
            pixels=(168 * 126, 266 * 196, 392 * 294),
            unknown_distance=0.31,
        ),
        Backbone(
            name="resnet34",
            repository="timm/resnet34.tv_in1k",
            revision="1b7b21cca82ff974d341713f777bf740c2db38c4",
            stride=4,
            cell=1,
            sharp_edges=False,
            pixels=(224 * 168, 304 * 228, 480 * 360),
            unknown_distance=0.32,
        ),
    )
}


def backbone_named(name: str) -> Backbone:
    if name not in BACKBONES:
        raise DepthError(f"Unknown backbone {name!r}. Known: {', '.join(BACKBONES)}.")
    return BACKBONES[name]


@lru_cache(maxsize=16)
def rays(camera: Camera, cell: int) -> Array:
    """(3, rows, columns): x/z and y/z of each cell's viewing ray, and the log of focal length."""
    across = (np.arange(camera.width // cell) * cell + (cell - 1) / 2 - camera.cx) / camera.fx
    down = (np.arange(camera.height // cell) * cell + (cell - 1) / 2 - camera.cy) / camera.fy
    log_focal = math.log(math.sqrt(camera.fx * camera.fy) / REFERENCE_FOCAL_PX)
    return np.stack(np.broadcast_arrays(across, down[:, None], log_focal)).astype(np.float32)
