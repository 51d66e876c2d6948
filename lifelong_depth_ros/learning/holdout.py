"""Setting samples aside for calibration and acceptance."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")
MIN_SAMPLES = 16
HELD_SHARE = 0.12
MIN_HELD, MAX_HELD = 6, 300
STRETCH = 30


def split(samples: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Training and held-out samples. Neighbours look alike, so whole stretches are held out."""
    count = len(samples)
    held = min(max(round(count * HELD_SHARE), MIN_HELD), MAX_HELD)
    stretches = max(2, round(held / STRETCH))
    length = held // stretches
    # The last stretch ends the recording, so it has training frames on one side only.
    ends = [count * (number + 1) // stretches for number in range(stretches)]
    is_held = {index for end in ends for index in range(end - length, end)}
    return (
        [sample for index, sample in enumerate(samples) if index not in is_held],
        [samples[index] for index in sorted(is_held)],
    )
