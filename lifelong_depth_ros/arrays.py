"""Type names used across the package."""

from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
# rclpy's and rosbags' messages share their field names but no base class.
Message = Any
