"""From a head's small, blurred map to depth at the camera's size, with the image's edges.

A tiny network splits the map into a near and a far layer, which differ only around depth edges,
and votes for one of them. The votes spread between pixels of like colour. Each pixel then takes
one layer's depth, so none flies between the two, and texture has nothing to choose on a plane.
tools/make_edges.py trains the network on simulated scenes; run it again after a change here.
"""

from functools import cache

import cv2
import numpy as np
from safetensors.numpy import load_file

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.model.backbones import ASSETS
from lifelong_depth_ros.sensors.rectify import resize

WEIGHTS = ASSETS / "edges.safetensors"
CELLS = 72 * 54  # in the network's grid, whatever the sizes of the map and the camera
BRIGHTNESS = 110  # images are brought to this mean, so that edges count at dusk too
DEPTH_GAIN = 8  # brings changes of log depth to about one
DILATIONS = (1, 2, 4, 1)
FEATURES = 7
NEAR_BIAS = 0.3  # in doubt a pixel is the obstacle's; training leaves this out
DEPTH_FLOW = 0.2 / (1 + (np.arange(256, dtype=np.float32) / 7) ** 1.5)
# How far each pass spreads the votes, in halves and then in quarters of a cell.
VOTE_STEPS = {2: (1, 2, 1), 4: (2, 1)}


def sharp_depth(
    log_depth: Array, validity: Array, image: Array, size: tuple[int, int], out: Array | None = None
) -> Array:
    """Metres at `size`, and NaN where `validity` is negative.

    The float32 maps and the rectified uint8 RGB image show the same view, each at any resolution.
    """
    scale = (CELLS / (size[0] * size[1])) ** 0.5
    columns, rows = (2 * max(4, round(side * scale / 2)) for side in size)
    log_depth, colours = resize(log_depth, (columns, rows)), guides(image, (columns, rows))
    log_depth, low, high = smoothed(log_depth)
    shift, nearer, farther, votes = _network(features(log_depth, colours[1]))

    votes = np.tanh(votes + NEAR_BIAS)
    for fineness, steps in VOTE_STEPS.items():
        votes = cv2.resize(votes, (fineness * columns, fineness * rows))
        for step, shares in zip(steps, _weights()[f"flow{fineness}"], strict=True):
            _spread(votes, colours[fineness], step, shares)
    # Enlarging the votes, not the choice, keeps outlines smooth at any size.
    is_near = cv2.resize(cv2.addWeighted(votes, 200, votes, 0, 127.5, dtype=cv2.CV_8U), size)
    cv2.threshold(is_near, 127, 1, cv2.THRESH_BINARY, is_near)

    unknown = resize(validity, (columns, rows)) < 0

    def layer(offset: Array) -> Array:
        moved = _blurred((log_depth + offset / DEPTH_GAIN).clip(low, high))
        return np.where(unknown, np.float32(np.nan), np.exp(moved))

    depth = cv2.resize(layer(shift + farther.clip(0)), size, out)
    return cv2.copyTo(cv2.resize(layer(shift - nearer.clip(0)), size), is_near, depth)


def smoothed(log_depth: Array, side: int = 5, margin: float = 0.01) -> tuple[Array, Array, Array]:
    """The map without its finest noise, and limits that keep depth to what it holds close by."""
    square = np.ones((side, side), np.uint8)
    low, high = cv2.erode(log_depth, square), cv2.dilate(log_depth, square)
    return _blurred(log_depth), low - margin, high + margin


def guides(image: Array, grid: tuple[int, int]) -> dict[int, Array]:
    """The image with 4, 2 and 1 pixels to the side of a cell."""
    image = resize(image, (4 * grid[0], 4 * grid[1]))
    image = cv2.convertScaleAbs(image, alpha=BRIGHTNESS / (sum(cv2.mean(image)) / 3 + 1))
    half = resize(image, (2 * grid[0], 2 * grid[1]))
    return {4: image, 2: half, 1: resize(half, grid)}


def features(log_depth: Array, image: Array) -> Array:
    """(rows, columns, 7) differences alone, so that neither scale nor hue matters."""
    layers = np.zeros((*log_depth.shape, FEATURES), np.float32)
    for axis in (0, 1):
        part, _ = _pairs(layers, 1, axis)
        part[..., axis] = np.diff(log_depth, axis=axis) * (2 * DEPTH_GAIN)
        part[..., 2 + axis] = np.sqrt(contrast(image, 1, axis), dtype=np.float32) / 6
    # The rest say whether cells of the same colour are nearer or farther than this one.
    for index, step in enumerate((2, 4)):
        spread = log_depth.copy()
        _spread(spread, image, step, DEPTH_FLOW)
        layers[..., 4 + index] = (spread - log_depth) * (4 * DEPTH_GAIN)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey, relief = grey - _mean(grey), log_depth - _mean(log_depth)
    layers[..., 6] = grey * _mean(grey * relief) / (_mean(grey * grey) + 20) * (4 * DEPTH_GAIN)
    return layers


def contrast(image: Array, step: int, axis: int) -> Array:
    """From 0 to 255, how each pixel's colour differs from that `step` further along an axis."""
    return cv2.cvtColor(cv2.absdiff(*_pairs(image, step, axis)), cv2.COLOR_RGB2GRAY)


@cache
def _weights() -> Tensors:
    return load_file(WEIGHTS)


def _blurred(values: Array) -> Array:
    return cv2.GaussianBlur(values, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)


def _mean(values: Array) -> Array:
    return cv2.blur(values, (9, 9))


def _pairs(values: Array, step: int, axis: int) -> tuple[Array, Array]:
    return (values[:, :-step], values[:, step:]) if axis else (values[:-step], values[step:])


def _spread(values: Array, image: Array, step: int, shares: Array) -> None:
    """Anisotropic diffusion, in place. `shares` is how much flows at each contrast."""
    for axis in (0, 1):
        first, second = _pairs(values, step, axis)
        flow: Array = cv2.LUT(contrast(image, step, axis), shares)
        flow *= cv2.subtract(second, first)
        cv2.add(first, flow, first)
        cv2.subtract(second, flow, second)


def _network(cells: Array) -> Array:
    """Residual dilated convolutions on blocks of 2×2 cells, giving (4, rows, columns).

    Each product is of one row, which is too small for BLAS to wake threads that the engine needs.
    """
    weights, rows, columns = _weights(), cells.shape[0] // 2, cells.shape[1] // 2
    blocks = cells.reshape(rows, 2, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)
    state = blocks @ weights["first"]
    layers = zip(DILATIONS, weights["kernels"], weights["biases"], weights["mixes"], strict=True)
    for gap, kernel, bias, mix in layers:
        padded = cv2.copyMakeBorder(state, gap, gap, gap, gap, cv2.BORDER_CONSTANT)
        wide = np.concatenate([padded[:, k * gap :][:, :columns] for k in range(3)], 2)
        mixed = sum((wide[k * gap :][:rows] @ kernel[k] for k in range(3)), bias)
        state += np.maximum(mixed, 0) @ mix
    found = (state @ weights["last"] + weights["last_bias"]).reshape(rows, columns, -1, 2, 2)
    return np.asarray(found.transpose(2, 0, 3, 1, 4).reshape(-1, *cells.shape[:2]))
