"""Endless batches of one environment's samples, read from disk as they are needed."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning.dataset import Profile, Samples
from lifelong_depth_ros.learning.trainer import draw
from lifelong_depth_ros.learning.views import recoloured
from lifelong_depth_ros.model.backbones import Backbone
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.paper import distributed
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Sample
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import LearnSettings

BATCH = 8
PAPER_CROP = (480, 320)
DENSE_SHARE = 0.3


@dataclass(frozen=True)
class ImageBatch:
    images: Tensor
    rays: Tensor
    depth: Tensor

    def to(self, device: str) -> "ImageBatch":
        return ImageBatch(self.images.to(device), self.rays.to(device), self.depth.to(device))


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
    if angle := augmentation.roll_degrees and random.uniform(-1, 1) * augmentation.roll_degrees:
        turn = cv2.getRotationMatrix2D((camera.cx, camera.cy), angle, 1)
        image = cv2.warpAffine(image, turn, size, borderMode=cv2.BORDER_REFLECT)
        depth = cv2.warpAffine(depth, turn, size, flags=cv2.INTER_NEAREST)
    if flip:
        image, depth = cv2.flip(image, 1), cv2.flip(depth, 1)
        camera = Camera(*size, camera.fx, camera.fy, size[0] - 1 - camera.cx, camera.cy)
    if augmentation.colour:
        image = recoloured(image, 1 + random.uniform(-1, 1, 3) * augmentation.colour)
    if mounting := whole.mounting:
        roll = mounting.roll + math.radians(angle)
        camera = replace(camera, mounting=replace(mounting, roll=-roll if flip else roll))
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


class Stream:
    def __init__(
        self,
        samples: Samples,
        pixels: int,
        backbone: Backbone,
        settings: LearnSettings,
        crops: bool,
        mounting: Mounting | None = None,
    ) -> None:
        self.samples, self.profile = samples, Profile.of(samples)
        self._mounting = mounting
        self._seed, self._cell = settings.seed, backbone.cell
        whole = self.size = backbone.input_size(self.profile.camera.size, pixels)
        self._augmentation = Augmentation(zoom=1.3, colour=0.3)
        if settings.preset == "paper" and self.profile.outdoors and crops:
            self.size = min(whole[0], PAPER_CROP[0]), min(whole[1], PAPER_CROP[1])
            crop = min(whole[0] / self.size[0], whole[1] / self.size[1])
            self._augmentation = Augmentation(colour=0.4, crop=crop)
        elif settings.preset == "paper":
            self._augmentation = Augmentation(
                colour=0.4, roll_degrees=5 * (not self.profile.outdoors)
            )

    def batch(self, step: int) -> ImageBatch:
        """This process's share of the step's batch."""
        views, share = [], math.ceil(BATCH / distributed.size())
        first = (step * distributed.size() + distributed.rank()) * share
        for position, index in draw(self._seed, first, share, len(self.samples)).items():
            sample = self.samples[index].sample()
            if sample.camera.mounting is None:
                sample = replace(sample, camera=replace(sample.camera, mounting=self._mounting))
            random = np.random.default_rng([self._seed, 1, position])
            views.append(
                make_view(sample, self.size, random, self._augmentation, random.random() < 0.5)
            )
        return ImageBatch(
            torch.from_numpy(np.stack([view.image for view in views])),
            torch.from_numpy(np.stack([rays(view.camera, self._cell) for view in views])),
            torch.from_numpy(np.stack([view.depth for view in views])),
        )
