"""The floor in a depth or label map, as a check on the mounting or in place of one."""

import math
from collections import deque

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.mounting import Mounting

POINTS, MIN_POINTS = 400, 60
CORRIDOR = 0.35  # tangent of the angle to either side, within which a robot is about to drive
NEAR = 0.6  # of the way from the horizon to the lowest labels, where the near floor begins
TOLERANCE, MIN_SHARE = 0.03, 0.6  # of depth, and of the near points that must lie within it
MAX_TILT_RAD = math.radians(25)
# Any three points may be on the floor, so fixed draws are as good as fresh ones.
TRIPLES = np.random.default_rng(0).random((400, 3))
MIN_VISIBLE, MAX_UNAIDED_TILT_RAD, MAX_UNAIDED_ROLL = 0.04, math.radians(30), 0.12

WINDOW, ENOUGH_VIEWS, PERSISTENT = 30, 12, 0.85
NEW_VIEW = 0.04  # mean change of log depth
MAX_HEIGHT_RATIO, MAX_PITCH_RAD, MAX_ROLL_RAD = 1.15, math.radians(3), math.radians(4)


def fit_floor(depth: Array, camera: Camera) -> Mounting | None:
    """The mounting that the floor just ahead implies. None if it is hidden, or tf gives none.

    `depth` is a map of any size, with 0 or NaN where there is no value.
    """
    if camera.mounting is None:
        return None
    camera = camera.resized(depth.shape[1], depth.shape[0])
    stride = max(1, min(depth.shape) // 80)
    rows, columns = (stride * index for index in np.nonzero(depth[::stride, ::stride] > 0))
    right, height, ahead = camera.level_points(columns, rows, 1.0)
    assert camera.mounting is not None
    dip = np.arctan2(camera.mounting.height_m - height, ahead)
    in_corridor = np.abs(right) < CORRIDOR * np.maximum(ahead, 0.5)
    near = np.flatnonzero(in_corridor & (dip > NEAR * dip[in_corridor].max(initial=0)))
    if len(near) < MIN_POINTS:
        return None
    near = near[np.linspace(0, len(near) - 1, min(POINTS, len(near))).astype(int)]
    rows, columns = rows[near], columns[near]
    rays = np.stack([(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy], -1)
    if rays.std(0).min() < 0.01:  # one line, as from a 2D scanner, lies in many planes
        return None
    points = np.column_stack([rays, np.ones(len(rays))]) * depth[rows, columns, None]
    plane = _dominant_plane(points, camera.mounting.down)
    return None if plane is None else Mounting.from_down(1 / np.linalg.norm(plane), plane)


def find_floor(depth: Array, camera: Camera) -> Mounting | None:
    """The same without tf, for a roughly upright camera: the largest plane with nothing below."""
    rows, columns = np.nonzero(depth)
    rows, columns = (index[:: len(index) // 1500 + 1] for index in (rows, columns))
    rays = [(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy, np.ones(len(rows))]
    points = np.stack(rays, -1) * depth[rows, columns, None]
    if np.count_nonzero(low := rays[1] > 0.1) < MIN_POINTS:
        return None
    planes = _planes_through(points[low], TRIPLES)
    down = planes / np.linalg.norm(planes, axis=1, keepdims=True)
    planes = planes[
        (down[:, 1] > math.cos(MAX_UNAIDED_TILT_RAD)) & (np.abs(down[:, 0]) < MAX_UNAIDED_ROLL)
    ]
    # Far away, even a road falls off a plane.
    reach = np.einsum("pi,ni->pn", planes, points)
    fits, below = np.abs(reach - 1) < TOLERANCE, (reach > 1 + 3 * TOLERANCE) & low
    shares = fits.mean(1) * (below.mean(1) < 0.02)
    if shares.max(initial=0) < MIN_VISIBLE:
        return None
    floor = points[fits[shares.argmax()]]
    plane = np.linalg.lstsq(floor, np.ones(len(floor)), rcond=None)[0]
    height_m = 1 / np.linalg.norm(plane)
    # A slice through a wall is a line, which lies in many planes.
    breadth = np.linalg.svd(floor - floor.mean(0), compute_uv=False)[1] / len(floor) ** 0.5
    return Mounting.from_down(height_m, plane) if breadth > 0.11 * height_m else None


def _planes_through(points: Array, draws: Array) -> Array:
    """A plane through each three of the points, such that `point @ plane == 1` on it."""
    a, b, c = points[(draws * len(points)).astype(int).T]
    normals = np.cross(b - a, c - a)
    with np.errstate(divide="ignore", invalid="ignore"):
        planes = np.nan_to_num(normals / (normals * a).sum(1, keepdims=True), posinf=0, neginf=0)
    return np.asarray(planes + 1e-12)


def _dominant_plane(points: Array, down: Array) -> Array | None:
    """RANSAC for `points @ plane == 1` among the planes that could be a floor."""
    fits = (
        np.abs(np.einsum("pi,ni->pn", _planes_through(points, TRIPLES[:48]), points) - 1)
        < TOLERANCE
    )
    inliers = fits[fits.sum(1).argmax()]
    if inliers.mean() < MIN_SHARE:
        return None
    plane: Array = np.linalg.lstsq(points[inliers], np.ones(inliers.sum()), rcond=None)[0]
    is_level = plane @ down > math.cos(MAX_TILT_RAD) * np.linalg.norm(plane)
    # Nothing lies beneath a floor, as the real one does beneath a table.
    is_lowest = np.mean(points @ plane > 1 + 3 * TOLERANCE) < 0.05
    return plane if is_level and is_lowest else None


class FloorCheck:
    """Says when the floor disagrees with tf in the same way in nearly every recent view.

    Ramps, camber and braking pass or stay small. A view counts once, however long a robot
    stands before it. Feed one check either depth or labels, a few frames a second at most.
    """

    def __init__(self) -> None:
        self._errors: deque[tuple[float, float, float]] = deque(maxlen=WINDOW)
        self._last_view: Array | None = None
        self._height_m = 0.0

    @property
    def views(self) -> int:
        """How many recent views showed a floor."""
        return len(self._errors)

    def add(self, depth: Array, camera: Camera) -> None:
        if camera.mounting is None:
            return
        view, last = _outline(depth), self._last_view
        if last is not None and np.abs(view - last).mean() < NEW_VIEW:
            return
        self._last_view = view
        if (seen := fit_floor(depth, camera)) is not None:
            told = camera.mounting
            # The floor's tilt in the level frame, which means the same for a turned camera.
            tilt = Mounting.from_down(0, told.rotation @ seen.down)
            self._errors.append((math.log(seen.height_m / told.height_m), tilt.pitch, tilt.roll))
            self._height_m = told.height_m

    def disagreement(self) -> str:
        """Empty while the floor is where tf puts it, or has not been seen enough."""
        if self.views < ENOUGH_VIEWS:
            return ""
        errors = np.array(self._errors)
        limits = np.array([math.log(MAX_HEIGHT_RATIO), MAX_PITCH_RAD, MAX_ROLL_RAD])
        shares = np.maximum((errors > limits).mean(0), (errors < -limits).mean(0))
        height, pitch, roll = np.median(errors, 0).tolist()
        findings = (
            f"{self._height_m * math.exp(height):.2f} m high, not {self._height_m:.2f} m",
            f"pitched {abs(math.degrees(pitch)):.1f}° further {'down' if pitch > 0 else 'up'}",
            f"rolled {abs(math.degrees(roll)):.1f}° further {'right' if roll > 0 else 'left'}",
        )
        found = [text for text, share in zip(findings, shares, strict=True) if share >= PERSISTENT]
        if not found:
            return ""
        return (
            f"The floor disagrees with tf: by the floor, the camera is {' and '.join(found)}. "
            "Check its bracket and calibration, and that base_frame lies on the ground."
        )


def _outline(depth: Array, cells: int = 8) -> Array:
    """Mean log depth on a coarse grid, to tell whether the scene has changed."""
    stride = max(1, min(depth.shape) // 80)
    depth = depth[::stride, ::stride]
    rows, columns = np.nonzero(depth > 0)
    cell = rows * cells // depth.shape[0] * cells + columns * cells // depth.shape[1]
    sums = np.bincount(cell, np.log(depth[rows, columns]), cells**2)
    outline: Array = sums / np.maximum(np.bincount(cell, minlength=cells**2), 1)
    return outline
