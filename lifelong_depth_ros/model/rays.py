"""What a head is told about the camera."""

import math
from functools import lru_cache

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.sensors.camera import Camera

REFERENCE_FOCAL_PX = 200.0


def log_focal(camera: Camera) -> float:
    return math.log(math.sqrt(camera.fx * camera.fy) / REFERENCE_FOCAL_PX)


@lru_cache(maxsize=16)
def rays(camera: Camera, cell: int) -> Array:
    """(3, rows, columns): x/z and y/z of each cell's viewing ray, and the log of focal length."""
    across = (np.arange(camera.width // cell) * cell + (cell - 1) / 2 - camera.cx) / camera.fx
    down = (np.arange(camera.height // cell) * cell + (cell - 1) / 2 - camera.cy) / camera.fy
    layers = np.broadcast_arrays(across, down[:, None], log_focal(camera))
    return np.stack(layers).astype(np.float32)
