"""Type names and an even choice, used across the package."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy.typing as npt

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
# rclpy's and rosbags' messages share their field names but no base class.
Message = Any
Item = TypeVar("Item")


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` items, spread over the whole sequence."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
