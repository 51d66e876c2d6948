"""Which samples a step gets: every one once an epoch, whatever the team's size."""

import math
from functools import lru_cache

import numpy as np

from lifelong_depth_ros.learning import team


@lru_cache(maxsize=16)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return [int(index) for index in np.random.default_rng([seed, epoch]).permutation(count)]


def draw(seed: int, step: int, batch: int, count: int) -> dict[int, int]:
    """This process's share of the step: for each position in the run, an index below `count`."""
    share = math.ceil(batch / team.size())
    first = (step * team.size() + team.rank()) * share
    positions = range(first, first + share)
    return {at: _order(seed, at // count, count)[at % count] for at in positions}
