"""Training views of a sample: cropped, flipped and recoloured, with the camera to match."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Sample
from lifelong_depth_ros.sensors.rectify import resize

Job = TypeVar("Job")
Result = TypeVar("Result")
DENSE_SHARE = 0.3


@dataclass(frozen=True)
class Augmentation:
    zoom: float = 1.0  # the longest lens, as a multiple of the real one
    colour: float = 0.0  # brightness, contrast and saturation change by up to this share
    roll_degrees: float = 0.0
    crop: float = 1.0  # a further fixed magnification, for crops of a larger input


def make_view(
    sample: Sample,
    size: tuple[int, int],
    random: np.random.Generator,
    augmentation: Augmentation,
    flip: bool,
) -> Sample:
    """A crop of `size`'s shape, resized to it. Nearly that shape is stretched, as at inference."""
    width, height = sample.camera.size
    mismatch = (size[0] / size[1]) / (width / height)
    mismatch = 1.0 if 0.85 < mismatch < 1.18 and augmentation.crop == 1 else mismatch
    zoom = augmentation.crop * augmentation.zoom ** random.random()
    crop_width = max(2, round(width * min(1, mismatch) / zoom))
    crop_height = max(2, round(height / max(1, mismatch) / zoom))
    left, top = (
        int(random.integers(room + 1)) for room in (width - crop_width, height - crop_height)
    )
    window = np.s_[top : top + crop_height, left : left + crop_width]
    whole = sample.camera
    camera = Camera(crop_width, crop_height, whole.fx, whole.fy, whole.cx - left, whole.cy - top)
    camera = camera.resized(*size)
    image, depth = resize(sample.image[window], size), _resize_labels(sample.depth[window], size)
    if augmentation.roll_degrees:
        angle = random.uniform(-1, 1) * augmentation.roll_degrees
        turn = cv2.getRotationMatrix2D((camera.cx, camera.cy), angle, 1)
        image = cv2.warpAffine(image, turn, size, borderMode=cv2.BORDER_REFLECT)
        depth = cv2.warpAffine(depth, turn, size, flags=cv2.INTER_NEAREST)
    if flip:
        image, depth = cv2.flip(image, 1), cv2.flip(depth, 1)
        camera = Camera(*size, camera.fx, camera.fy, size[0] - 1 - camera.cx, camera.cy)
    if augmentation.colour:
        image = _recolour(image, 1 + random.uniform(-1, 1, 3) * augmentation.colour)
    return Sample(image, depth, camera)


def _resize_labels(depth: Array, size: tuple[int, int]) -> Array:
    """Sparse labels are moved one by one, since sampling would lose most of them."""
    if cv2.countNonZero(depth) > DENSE_SHARE * depth.size:
        return cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    rows, columns = np.nonzero(depth > 0)
    resized = np.zeros(size[::-1], np.float32)
    down, across = size[1] / depth.shape[0], size[0] / depth.shape[1]
    resized[((rows + 0.5) * down).astype(int), ((columns + 0.5) * across).astype(int)] = depth[
        rows, columns
    ]
    return resized


def _recolour(image: Array, factors: Array) -> Array:
    brightness, contrast, saturation = factors
    luma = np.array([0.299, 0.587, 0.114])
    mix = (saturation * np.eye(3) + (1 - saturation) * luma) * contrast
    offset = np.full((3, 1), (1 - contrast) * (luma @ cv2.mean(image)[:3]))
    return cv2.transform(image, np.hstack([mix, offset]) * brightness)


def label_points(depth: Array, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Rows and columns of up to `count` labelled pixels, in random order."""
    labelled = np.flatnonzero(depth > 0)
    labelled = random.choice(labelled, min(count, len(labelled)), replace=False)
    rows, columns = np.divmod(labelled, depth.shape[1])
    return rows, columns


def in_parallel(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Results in order, computed a little ahead on the cores that the network leaves free."""
    workers = min(6, math.floor(len(os.sched_getaffinity(0)) / 3))
    if not workers:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(workers) as pool:
        ahead: deque[Future[Result]] = deque()
        for job in jobs:
            ahead.append(pool.submit(work, job))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
