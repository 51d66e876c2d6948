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
def rays(camera: Camera, cell: float) -> Array:
    """(6, rows, columns), with `cell` pixels to each side of a cell.

    They are x/z and y/z, the log of focal length, how far the ray drops towards the ground for
    each metre of depth, the log of the camera's height, and 1 if the last two are known.
    """
    columns, rows = ((np.arange(round(side / cell)) + 0.5) * cell - 0.5 for side in camera.size)
    across, down = (columns - camera.cx) / camera.fx, (rows[:, None] - camera.cy) / camera.fy
    mounted: list[Array | float] = [0, 0, 0]
    if camera.mounting is not None:
        x, y, z = camera.mounting.down
        mounted = [x * across + y * down + z, math.log(camera.mounting.height_m), 1]
    layers = np.broadcast_arrays(across, down, log_focal(camera), *mounted)
    return np.stack(layers).astype(np.float32)
