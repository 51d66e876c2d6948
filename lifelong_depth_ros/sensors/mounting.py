"""How a camera sits above the ground."""

import math
from dataclasses import dataclass

import numpy as np

from lifelong_depth_ros.arrays import Array


@dataclass(frozen=True)
class Mounting:
    """The rectified camera above the base frame's ground. Angles are in radians."""

    height_m: float
    pitch: float = 0.0  # positive when it looks down
    roll: float = 0.0  # positive when its right side is the lower one

    @classmethod
    def from_down(cls, height_m: float, down: Array) -> "Mounting":
        """`down` points at the ground, in the camera's axes."""
        x, y, z = map(float, down)
        return cls(float(height_m), math.atan2(z, math.hypot(x, y)), math.atan2(x, y))

    @property
    def rotation(self) -> Array:
        """3×3, from the rectified optical frame to a level one: x right, y down, z ahead."""
        cos, sin = math.cos(self.pitch), math.sin(self.pitch)
        pitched = np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
        cos, sin = math.cos(self.roll), math.sin(self.roll)
        rotation: Array = pitched @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return rotation

    @property
    def down(self) -> Array:
        """The unit vector towards the ground, in the rectified optical frame."""
        down: Array = self.rotation[1]
        return down

    @property
    def turns(self) -> int:
        """The anticlockwise quarter turns that put the image most nearly upright."""
        # A view of the floor or the ceiling has no upright.
        return round(-self.roll / (math.pi / 2)) % 4 if abs(self.pitch) < math.radians(75) else 0
