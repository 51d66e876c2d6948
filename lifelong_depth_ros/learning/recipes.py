"""How a head is trained on each kind of recording."""

from dataclasses import dataclass

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.model.routing import unit_length

# Between the embeddings of neighbouring samples: one drive's lie below this, and unrelated
# pictures' above.
REPETITIVE_SPACING = 0.075


@dataclass(frozen=True)
class Recipe:
    views: int  # encoded in all, unless a sample would get fewer than two or more than five
    least_steps: int
    # Each view but a sample's first is seen through another lens, and turned.
    zoom: tuple[float, float]
    pitch_degrees: float
    roll_degrees: float
    obstacles: int = 0  # the most that are pasted into one view
    # Each batch is varied further, which needs no encoding.
    dropout: float = 0.0
    stretch: float = 0.0  # of the world along the view, as a longer lens shows it
    shake: float = 0.002  # of the horizon, as under braking
    tilt: float = 0.0  # of the rays of a camera without a mounting
    unmounted: float = 0.5  # the share of views that lose their mounting
    # Weights in the loss.
    obstacle: float = 1.0  # a label above the ground, against one on it
    too_far: float = 0.0  # added where such a label is estimated too far away
    front: float = 0.3  # the nearest obstacle of each bearing
    phantom: float = 20.0  # an estimate that would be an obstacle before the nearest true one


# A head that is left alone recalls the ground and the places of a drive, and overlooks the rest.
# Lighter weights give fewer phantoms, but miss more.
WHEELED = Recipe(
    views=1100,
    least_steps=250,
    zoom=(0.8, 1.5),
    pitch_degrees=5,
    roll_degrees=3,
    obstacles=6,
    dropout=0.25,
    stretch=0.05,
    shake=0.005,
    unmounted=0.1,
    obstacle=3,
    too_far=0.5,
    front=1,
    phantom=10,
)
HAND_HELD = Recipe(
    views=560, least_steps=120, zoom=(1, 1.6), pitch_degrees=10, roll_degrees=60, tilt=0.25
)
MANY_PLACES = Recipe(views=1400, least_steps=120, zoom=(1, 1.4), pitch_degrees=3, roll_degrees=2)


def is_repetitive(embeddings: Array) -> bool:
    units = unit_length(embeddings)
    similarity = units @ units.T
    np.fill_diagonal(similarity, -1)
    return 1 - float(np.median(similarity.max(1))) < REPETITIVE_SPACING


def recipe_for(level: bool, embeddings: Array) -> Recipe:
    if level:
        return WHEELED
    return HAND_HELD if is_repetitive(embeddings) else MANY_PLACES
