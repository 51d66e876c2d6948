"""Choosing the environment of a frame from the encoder's embedding of it."""

from collections.abc import Mapping

import numpy as np

from lifelong_depth_ros.arrays import Array

MAX_EMBEDDINGS = 160
CANDIDATES, CENTROIDS = 5, 8
SWITCH_FRAMES, MAX_DOUBT_FRAMES = 3, 10
# Shares of the distance at which a scene is unknown.
SWITCH_MARGIN, CLEAR_MARGIN, CLEARLY_KNOWN, SCENE_CUT = 0.04, 0.15, 0.8, 0.45


def unit_length(embeddings: Array) -> Array:
    embeddings = embeddings.astype(np.float32)
    scaled: Array = embeddings / (np.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-9)
    return scaled


def similarities(embeddings: Array, embedding: Array) -> Array:
    """Cosines, if both are of unit length."""
    # einsum stays on this thread, where a BLAS call would wake threads that fight the engine's.
    cosines: Array = np.einsum("...d,d->...", embeddings, embedding)
    return cosines


def nearest_distance(embeddings: Array, embedding: Array) -> float:
    """One minus the cosine to the nearest of `embeddings`, or 1 if there are none."""
    return (
        max(0.0, 1 - float(similarities(embeddings, embedding).max())) if len(embeddings) else 1.0
    )


def most_varied(embeddings: Array, count: int) -> list[int]:
    """Indices, in order, of up to `count` embeddings that leave no other far away."""
    if len(embeddings) <= count:
        return list(range(len(embeddings)))
    similarity = -(embeddings @ embeddings.mean(0))
    chosen = [int(similarity.argmin())]
    similarity[:] = -np.inf
    while len(chosen) < count:
        np.maximum(similarity, embeddings @ embeddings[chosen[-1]], out=similarity)
        similarity[chosen[-1]] = np.inf
        chosen.append(int(similarity.argmin()))
    return sorted(chosen)


def is_blank(image: Array) -> bool:
    """Whether a frame is black, featureless or blinded."""
    stride = max(1, min(image.shape[:2]) // 24)
    grey = image[::stride, ::stride].astype(np.float32).sum(-1) / 3
    dark, light = np.count_nonzero(grey < 12) / grey.size, np.count_nonzero(grey > 245) / grey.size
    return bool(grey.std() < 3 or dark > 0.97 or light > 0.85)


class Router:
    """Follows the nearest environment, but not for a single frame or a small lead.

    Distances are scaled so that 1 is the edge of the known.
    """

    def __init__(self) -> None:
        self.current: str | None = None
        self._challenged = self._doubt = 0
        self._previous = np.empty(0, np.float32)

    def recognises(self, distance: float, embedding: Array, unknown_distance: float) -> bool:
        """An unknown scene that drifts just inside the edge for a few frames stays unknown."""
        previous, self._previous = self._previous, embedding
        cut = previous.shape != embedding.shape or (
            nearest_distance(previous[None], embedding) > SCENE_CUT * unknown_distance
        )
        if cut or distance < CLEARLY_KNOWN:
            self._doubt = 0
        self._doubt = min(max(self._doubt + (2 if distance > 1 else -1), 0), MAX_DOUBT_FRAMES)
        return not self._doubt

    def choose(self, distances: Mapping[str, float]) -> str:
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


class CoarseSearch:
    """The few environments worth a full comparison, judged by the centroids of their views."""

    def __init__(self, embeddings: Mapping[str, Array]) -> None:
        self._names = list(embeddings)
        if len(embeddings) > CANDIDATES:
            self._centroids = np.stack([self._centroids_of(own) for own in embeddings.values()])

    @staticmethod
    def _centroids_of(embeddings: Array) -> Array:
        """A centroid is near many views, where a single view is near few."""
        seeds = embeddings[np.resize(most_varied(embeddings, CENTROIDS), CENTROIDS)]
        similarity = seeds @ embeddings.T
        return unit_length((similarity >= similarity.max(0)).astype(np.float32) @ embeddings)

    def __call__(self, embedding: Array) -> list[str]:
        if len(self._names) <= CANDIDATES:
            return self._names
        similarity = similarities(self._centroids, embedding).max(1)
        return [self._names[index] for index in np.argsort(-similarity)[:CANDIDATES]]
