"""How well depth edges are placed, and how many pixels fly between surfaces. Needs dense truth."""

import math

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array

# Neighbours whose depths differ by more than such a ratio have a boundary between them.
RATIOS = np.linspace(1.05, 1.25, 10)
# Of the image's diagonal, 2 pixels at 320×240: an RGB-D camera's labels are registered no better.
TOLERANCE = 0.005
# Of the diagonal: how far around a true edge pixels can fly, and how far shadows are filled in.
REACH = 0.01
IN_BETWEEN_RATIO = 1.1


def boundary_f1(depth: Array, truth: Array, tolerance: float = TOLERANCE) -> float | None:
    """Depth Pro's scale-invariant boundary F1 (Bochkovskii et al., 2024), with a tolerance.

    A boundary matches one that faces the same way within `tolerance`; 0 is the published score.
    Truth is 0 where there is no label. None if it has no boundary.
    """
    truth, around = _without_shadows(truth), _square(truth, tolerance)
    true, found = _steps(truth), _steps(np.where(truth > 0, depth, np.nan))
    if not (true > RATIOS[0]).any():
        return None
    near_true, near_found = (
        np.stack([cv2.dilate(side, around) for side in steps]) for steps in (true, found)
    )
    precision, recall = _matched(found, near_true), _matched(true, near_found)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-9)
    return float(np.average(f1, weights=RATIOS))


def in_between(depth: Array, truth: Array) -> float | None:
    """Of the pixels around true edges, the share that is on neither of the estimate's own sides.

    The sides are its nearest and farthest depth close by, so a wrong scale does not count.
    """
    truth, around = _without_shadows(truth), _square(truth, REACH)
    on_edge = (_steps(truth) > RATIOS[-1]).any(0)
    counted = (cv2.dilate(on_edge.view(np.uint8), around) > 0) & np.isfinite(depth)
    if not counted.any():
        return None
    near = cv2.erode(np.nan_to_num(depth, nan=np.inf), around)[counted]
    far = cv2.dilate(np.nan_to_num(depth), around)[counted]
    depth = depth[counted]
    return float(np.mean((depth > near * IN_BETWEEN_RATIO) & (depth < far / IN_BETWEEN_RATIO)))


def _square(image: Array, share: float) -> Array:
    return np.ones((2 * round(share * math.hypot(*image.shape)) + 1,) * 2, np.uint8)


def _without_shadows(truth: Array) -> Array:
    """An RGB-D camera has no labels just beside a near object; they belong to the farther side."""
    around, labelled = _square(truth, REACH), truth > 0
    enclosed = cv2.morphologyEx(labelled.view(np.uint8), cv2.MORPH_CLOSE, around) > 0
    return np.where(enclosed & ~labelled, cv2.dilate(truth, around), truth)


def _steps(depth: Array) -> Array:
    """(4, h, w) ratios of neighbours: farther to the right, below, left and above."""
    depth = np.pad(np.where(depth > 0, depth, np.nan), (0, 1), "edge")
    onward = np.stack([depth[:-1, 1:], depth[1:, :-1]]) / depth[:-1, :-1]
    return np.nan_to_num(np.concatenate([onward, 1 / onward]), nan=1.0)


def _matched(steps: Array, others: Array) -> Array:
    """For each ratio, the share of boundaries with a match, averaged over the ways they face."""
    shares = []
    for side, other in zip(steps, others, strict=True):
        any_ratio = side > RATIOS[0]
        mine, theirs = (values[any_ratio] > RATIOS[:, None] for values in (side, other))
        shares.append((mine & theirs).sum(1) / np.maximum(mine.sum(1), 1))
    return np.asarray(np.mean(shares, 0))
