"""From a head's small maps to depth and calibrated uncertainty at the camera's size."""

from dataclasses import dataclass

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array

MIN_SUPPORT_LOGIT = -2.0
EDGE_RATIO, EDGE_SHARE = 1.3, 0.55
EDGE_WORK_PIXELS = 30_000
MIN_RELATIVE_SIGMA, MAX_RELATIVE_SIGMA = 0.005, 3.0
SQUARE_3, SQUARE_5 = np.ones((3, 3), np.uint8), np.ones((5, 5), np.uint8)
# Weights of the cues below that take the head's own error estimate as it is.
UNCALIBRATED = np.array([0, 1, 0, 0, 0, 0], np.float32)

Buffers = tuple[Array, Array]  # for depth and uncertainty, (height, width) float32 each


@dataclass(frozen=True)
class Maps:
    log_depth: Array
    log_sigma: Array | None  # of the relative error
    support: Array  # logit that labels reach such a place


def cues(maps: Maps, distance: float) -> Array:
    """(6, h, w) signs of error. Calibration weighs them into the log of relative sigma."""
    assert maps.log_sigma is not None
    contrast = cv2.morphologyEx(maps.log_depth, cv2.MORPH_GRADIENT, SQUARE_5)
    layers = np.empty((len(UNCALIBRATED), *contrast.shape), np.float32)
    layers[0] = 1
    layers[1] = maps.log_sigma
    layers[2] = np.log(contrast + 0.1)
    layers[3] = np.abs(maps.log_depth - maps.log_depth.mean())
    layers[4] = 1 / (1 + np.exp(maps.support.clip(-20, 20)))
    layers[5] = np.log(distance + 0.1)
    return layers


def relative_sigma(layers: Array, calibration: Array) -> Array:
    log_sigma = np.einsum("k,k...->...", calibration, layers)
    sigma: Array = np.exp(log_sigma.clip(np.log(MIN_RELATIVE_SIGMA), np.log(MAX_RELATIVE_SIGMA)))
    return sigma.astype(np.float32, copy=False)


def depth_at(
    maps: Maps, size: tuple[int, int], sharp_edges: bool, out: Array | None = None
) -> Array:
    """Metres, NaN where labels never reach."""
    if sharp_edges:
        return _sharp_depth(maps, size, out)
    depth = np.exp(maps.log_depth)
    depth[maps.support < MIN_SUPPORT_LOGIT] = np.nan
    return cv2.resize(depth, size, out)


def _sharp_depth(maps: Maps, size: tuple[int, int], out: Array | None) -> Array:
    """Across a depth edge, each pixel takes one side's depth, so none flies between the two."""
    height, width = maps.log_depth.shape
    factor = max(1, round((EDGE_WORK_PIXELS / (width * height)) ** 0.5))
    work_size = width * factor, height * factor
    nearness = np.exp(-maps.log_depth)
    far, near = cv2.erode(nearness, SQUARE_3), cv2.dilate(nearness, SQUARE_3)
    farthest, nearest = cv2.erode(far, SQUARE_5), cv2.dilate(near, SQUARE_5)
    # A plane is a steady slope in inverse depth; an edge has most of its change in one place.
    is_edge = (near > far * EDGE_RATIO) & (near - far > EDGE_SHARE * (nearest - farthest))
    far, near = cv2.erode(far, SQUARE_3), cv2.dilate(near, SQUARE_3)
    nearness[maps.support < MIN_SUPPORT_LOGIT] = np.nan

    nearness, far, near = (cv2.resize(layer, work_size) for layer in (nearness, far, near))
    edge = cv2.resize(is_edge * np.uint8(255), work_size)
    side = np.where(nearness * nearness > far * near, near, far)
    depth = 1 / np.where((edge > 0) & (nearness > 0), side, nearness)

    smooth = cv2.resize(depth, size, out)
    stepped = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    around_edge = cv2.resize(cv2.dilate(edge, SQUARE_3), size, interpolation=cv2.INTER_NEAREST)
    cv2.copyTo(stepped, around_edge, smooth)
    return smooth


def to_metres(
    maps: Maps,
    calibration: Array,
    distance: float,
    size: tuple[int, int],
    sharp_edges: bool,
    out: Buffers | None = None,
) -> tuple[Array, Array | None]:
    """Depth, and one standard deviation if the maps have the head's error estimate."""
    depth_out, sigma_out = (None, None) if out is None else out
    depth = depth_at(maps, size, sharp_edges, depth_out)
    if maps.log_sigma is None:
        return depth, None
    sigma = cv2.resize(relative_sigma(cues(maps, distance), calibration), size, sigma_out)
    return depth, np.multiply(sigma, depth, out=sigma)
