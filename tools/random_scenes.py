"""Random pictures with exact depth edges, and the blurred maps that a head would make of them."""

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array

SIDE = 192  # pixels, of a picture that would be 320×240 in all
ACROSS, DOWN = np.meshgrid(*[np.arange(SIDE, dtype=np.float32)] * 2)
Random = np.random.Generator


def _between(random: Random, low: float, high: float) -> float:
    return float(low * (high / low) ** random.random())


def _noise(random: Random, period: float, interpolation: int = cv2.INTER_CUBIC) -> Array:
    coarse = random.standard_normal((int(SIDE / period) + 3,) * 2, np.float32)
    fine = cv2.resize(coarse, None, fx=period, fy=period, interpolation=interpolation)
    left, top = random.integers(period + 1, size=2)
    return fine[top : top + SIDE, left : left + SIDE]


def _colour(random: Random) -> Array:
    tint = random.normal(0, _between(random, 0.03, 0.35), 3)
    return (random.uniform(15, 240) * np.exp(tint)).astype(np.float32)


def _shape(random: Random, x: float, foot: float, size: float) -> Array:
    """A mask that ends at the row `foot`: a box, a blob, a pole or a table on its legs."""
    mask, kind = np.zeros((SIDE, SIDE), np.uint8), random.random()
    width, height = size * _between(random, 0.5, 2), size * _between(random, 0.5, 2)
    turn = random.normal(0, random.choice([2, 10, 50]))
    if kind < 0.12:
        width, height = _between(random, 3, 14), 3 * height
    box = (x, foot - height / 2), (width, height), turn
    corners = cv2.boxPoints(box) + random.normal(0, 0.07 * min(width, height), (4, 2))
    if kind < 0.6:
        cv2.fillPoly(mask, [corners.astype(np.int32)], 1)
    elif kind < 0.75:
        cv2.ellipse(mask, box, 1, -1)
    elif kind < 0.87:
        cv2.ellipse(mask, box, 1, -1)
        mask = cv2.remap(mask, *_warped(random, size / 8, 20), cv2.INTER_NEAREST)
    else:
        corners[:, 1] = foot - height + (corners[:, 1] - foot + height) * random.uniform(0.15, 0.5)
        cv2.fillPoly(mask, [corners.astype(np.int32)], 1)
        for column, row in corners.astype(int):
            cv2.line(mask, (column, row), (column, int(foot)), 1, int(2 + size / 30))
    return mask


def _warped(random: Random, pixels: float, period: float) -> tuple[Array, Array]:
    return ACROSS + pixels * _noise(random, period), DOWN + pixels * _noise(random, period)


def _surface(random: Random) -> Array:
    """Plain, grainy, tiled or painted: most edges in a picture are not edges in depth."""
    shade = 1 + _between(random, 0.02, 0.2) * _noise(random, _between(random, 30, 120))
    if random.random() < 0.5:
        kind = int(random.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR]))
        shade *= np.exp(_between(random, 0.02, 0.5) * _noise(random, _between(random, 2, 40), kind))
    if random.random() < 0.3:
        turn = random.uniform(0, np.pi)
        for _ in range(int(_between(random, 10, 300))):
            start, angle = random.uniform(0, SIDE, 2), turn + random.integers(2) * np.pi / 2
            end = start + _between(random, 2, 60) * np.array([np.cos(angle), np.sin(angle)])
            ends = np.array([start, end], int).tolist()
            cv2.line(shade, *ends, _between(random, 0.25, 2), int(_between(random, 1, 8)))
    if random.random() < 0.15:
        x, y = random.normal(0, 0.06, 2).tolist()
        shade *= 1 - random.uniform(0, 0.6) * ((ACROSS * x + DOWN * y) % 1 < random.uniform(0, 0.5))
    return cv2.merge([shade * channel for channel in _colour(random)])


def scene(random: Random) -> tuple[Array, Array, Array]:
    """An RGB picture of a room or a street, its log depth, and that of the place when empty."""
    if street := random.random() < 0.3:
        horizon, wall = random.uniform(10, 120), _between(random, 4, 30)
    else:
        horizon, wall = random.uniform(-100, 130), random.uniform(40, 160)
    floor = DOWN - horizon + random.normal(0, 0.08) * (ACROSS - SIDE / 2)
    inverse_depth, image = np.full_like(DOWN, wall), _surface(random)

    def add(plane: Array, mask: Array | bool = True) -> None:
        seen = ((plane > inverse_depth) & mask).astype(np.uint8)
        if random.random() < 0.3:  # a soft shadow around it
            rim = cv2.GaussianBlur(seen.astype(np.float32), (0, 0), random.uniform(1, 4))
            image[:] *= cv2.merge([1 - random.uniform(0, 0.8) * rim] * 3)
        cv2.copyTo(plane.astype(np.float32), seen, inverse_depth)
        alike = random.random() < 0.07  # an edge that the picture hardly shows is still an edge
        cv2.copyTo(image * random.uniform(0.9, 1.1) if alike else _surface(random), seen, image)

    add(floor)
    for _ in range(random.integers(12) * street):  # shadows, kerbs and markings
        mask = np.zeros((SIDE, SIDE), np.uint8)
        start = np.array([random.uniform(0, SIDE), horizon + _between(random, 5, 100)])
        ends = (start + random.normal(0, (60, 6), (2, 2))).astype(int).tolist()
        cv2.line(mask, *ends, 1, int(_between(random, 1, 14)))
        image[(mask > 0) & (floor > wall)] *= _between(random, 0.3, 2)
    for _ in range(random.integers(3)):
        axis = ACROSS if street or random.random() < 0.7 else DOWN
        add(wall + random.normal(0, 0.7) * (axis - random.uniform(0, SIDE)))
    empty = -np.log(inverse_depth)
    for _ in range(int(_between(random, 4, 30) / (1 + street))):
        x, foot, size = random.uniform(0, SIDE), random.uniform(0, 240), _between(random, 14, 120)
        if street:
            foot = horizon + _between(random, wall, 150)
            size = 5 + (foot - horizon) * _between(random, 0.3, 1.3)
        mask = _shape(random, x, foot, size)
        behind = float(inverse_depth[min(int(foot), SIDE - 1), int(x)])
        standing = foot - horizon > wall and random.random() < (0.85 if street else 0.5)
        near = foot - horizon if standing else min(behind * np.exp(random.exponential(0.3)), 500)
        slope = random.normal(0, random.choice([0.001, 0.004]), 2)
        tilt = slope[0] * (ACROSS - x) + slope[1] * (DOWN - foot)
        add(near * (1 + tilt).clip(0.4), mask > 0)
    for _ in range(
        int(_between(random, 3, 40))
    ):  # posters, clutter and shadows, each on one surface
        x, foot = random.integers(SIDE, size=2)
        mask = _shape(random, float(x), float(foot), _between(random, 4, 50)) > 0
        mask &= np.abs(inverse_depth / inverse_depth[foot, x] - 1) < 0.2
        image[mask] = _colour(random) if random.random() < 0.6 else image[mask] * 0.6
    image = cv2.GaussianBlur(image, (0, 0), random.uniform(0.4, 1.1))
    image += random.standard_normal(image.shape, np.float32) * _between(random, 0.7, 10)
    return image.clip(0, 255).astype(np.uint8), -np.log(inverse_depth), empty


def as_a_head_sees(random: Random, log_depth: Array, empty: Array) -> tuple[Array, Array]:
    """Log depth that is blurred, misplaced and marked by patches; and the best to make of it.

    Both share a slow error, which no picture could correct.
    """
    # Heads know the ground well, however steeply it recedes; what they blur is what stands on it.
    known = cv2.GaussianBlur(empty, (0, 0), 1.5, borderType=cv2.BORDER_REPLICATE)
    things = log_depth - empty
    blur = _between(random, 1.7, 7.5)
    moved = _warped(random, blur * random.uniform(0.3, 0.7), 24)
    seen = cv2.remap(things, *moved, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    fine, coarse = (cv2.GaussianBlur(seen, (0, 0), blur * times) for times in (0.8, 2.2))
    seen = fine + (coarse - fine) * (0.4 + 0.3 * _noise(random, 40)).clip(0, 1)
    # Errors come in blobs, and most where there is much to get wrong.
    clutter = cv2.blur(np.abs(coarse - things), (31, 31)).clip(0, 0.1)
    blobs = _noise(random, _between(random, 14, 30)) * np.exp(0.5 * _noise(random, 30))
    seen += blobs * (_between(random, 0.004, 0.04) + random.uniform(0, 0.6) * clutter)
    seen += random.uniform(0, 0.25) * clutter * _noise(random, _between(random, 4, 10))
    patch, rough = random.uniform(10, 19), _between(random, 0.003, 0.025)
    seen += rough * _noise(random, patch, cv2.INTER_NEAREST)
    slow = random.uniform(0, 0.06) * _noise(random, 50)
    return known + seen + 0.5 * rough * _noise(random, 4) + slow, log_depth + slow
