"""Whether an image's tf frame looks along z, as it should, or along x, as in many simulators."""

import math
import re

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.sensors.transforms import TransformTree

OPTICAL_FROM_BODY = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)
# Frames that have z up, by REP 103, and can stand in for a missing base frame.
UPRIGHT_NAMES = re.compile("base|body|chassis|lidar|laser|scan|velo|livox|ouster|os_sensor|hesai")
AGAINST_THE_NAME = 60


def has_body_axes(tf: TransformTree, frame: str, base: str) -> bool:
    """The one rule for labels, clouds and the mounting. Takes what tf tells, else the name."""
    if "optical" in frame.lower():
        return False
    poses = tf.poses_around(frame)
    for name in tf.children(frame):
        if "optical" in name.lower() and name in poses and poses[name][0, 2] > 0.99:
            return True
    named_body = "link" in frame.lower()
    stand_ins = (n for n in sorted(poses) if UPRIGHT_NAMES.search(n) and "optical" not in n)
    upright = base if base in poses else next(stand_ins, None)
    if upright is None:
        return named_body
    as_optical, as_body = _oddity(poses[upright]), _oddity(OPTICAL_FROM_BODY @ poses[upright])
    return as_body - as_optical < (AGAINST_THE_NAME if named_body else -AGAINST_THE_NAME)


def _oddity(optical_from_base: Array) -> float:
    """Roughly the degrees from a usual mounting, which is upright, ahead, and level or down."""
    mounting = Mounting.from_down(0, -optical_from_base[:3, 2])
    pitch, roll = math.degrees(mounting.pitch), math.degrees(mounting.roll)
    rolled = min(abs(roll), 90) * math.cos(mounting.pitch)
    return rolled + max(-2 * pitch, pitch / 2) + 40 * (1 - abs(float(optical_from_base[2, 0])))
