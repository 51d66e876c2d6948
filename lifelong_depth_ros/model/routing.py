"""Choosing the environment of a frame from the encoder's key."""

from collections.abc import Mapping

import numpy as np

from lifelong_depth_ros.arrays import Array

MAX_KEYS = 160
SHORTLIST, LANDMARKS = 5, 8
SWITCH_FRAMES = 3
# Shares of the distance at which a scene is unknown.
SWITCH_MARGIN, CLEAR_MARGIN = 0.04, 0.15


def unit_length(keys: Array) -> Array:
    keys = keys.astype(np.float32)
    scaled: Array = keys / (np.linalg.norm(keys, axis=-1, keepdims=True) + 1e-9)
    return scaled


def nearest_distance(keys: Array, key: Array) -> float:
    """One minus the cosine to the nearest of `keys`; both of unit length. 1 without keys."""
    # einsum stays on this thread, where a BLAS call would wake threads that fight the engine's.
    return max(0.0, 1 - float(np.einsum("kd,d->k", keys, key).max())) if len(keys) else 1.0


def most_varied(keys: Array, count: int) -> list[int]:
    """Indices, in order, of up to `count` keys that leave no other key far away."""
    if len(keys) <= count:
        return list(range(len(keys)))
    similarity = -(keys @ keys.mean(0))
    chosen = [int(similarity.argmin())]
    similarity[:] = -np.inf
    while len(chosen) < count:
        np.maximum(similarity, keys @ keys[chosen[-1]], out=similarity)
        similarity[chosen[-1]] = np.inf
        chosen.append(int(similarity.argmin()))
    return sorted(chosen)


def is_blank(image: Array) -> bool:
    """Whether a frame is black, featureless or blinded."""
    stride = max(1, min(image.shape[:2]) // 24)
    grey = image[::stride, ::stride].astype(np.float32).sum(-1) / 3
    dark, light = np.count_nonzero(grey < 12) / grey.size, np.count_nonzero(grey > 245) / grey.size
    return bool(grey.std() < 3 or dark > 0.97 or light > 0.85)


class Switch:
    """Follows the nearest environment, but not for a single frame or a small lead."""

    def __init__(self) -> None:
        self.current: str | None = None
        self._challenged = 0

    def choose(self, distances: Mapping[str, float]) -> str:
        """Distances are scaled so that 1 is the edge of the known."""
        nearest = min(distances, key=distances.__getitem__)
        held = distances.get(self.current or "", np.inf)
        lead = held - distances[nearest]
        self._challenged = self._challenged + 1 if lead > SWITCH_MARGIN else 0
        if (
            self.current is None
            or held > 1
            or lead > CLEAR_MARGIN
            or self._challenged >= SWITCH_FRAMES
        ):
            self.current, self._challenged = nearest, 0
        return self.current


class Shortlist:
    """The few environments worth a full comparison, judged by a handful of keys from each."""

    def __init__(self, keys: Mapping[str, Array]) -> None:
        self._names = list(keys)
        if len(keys) > SHORTLIST:
            self._landmarks = np.stack([self._landmarks_of(own) for own in keys.values()])

    @staticmethod
    def _landmarks_of(keys: Array) -> Array:
        """Centres of clusters, which are near many views where a single key is near few."""
        seeds = keys[np.resize(most_varied(keys, LANDMARKS), LANDMARKS)]
        similarity = seeds @ keys.T
        return unit_length((similarity >= similarity.max(0)).astype(np.float32) @ keys)

    def __call__(self, key: Array) -> list[str]:
        if len(self._names) <= SHORTLIST:
            return self._names
        nearness = np.einsum("eld,d->el", self._landmarks, key).max(1)
        return [self._names[index] for index in np.argsort(-nearness)[:SHORTLIST]]
