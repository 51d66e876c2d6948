"""Endless batches of one environment's samples, read from disk as they are needed."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.learning.dataset import Profile, Samples
from lifelong_depth_ros.learning.trainer import draw
from lifelong_depth_ros.learning.views import Augmentation, make_view
from lifelong_depth_ros.model.backbones import Backbone
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.paper import distributed
from lifelong_depth_ros.settings import LearnSettings

BATCH = 8
PAPER_CROP = (480, 320)


@dataclass(frozen=True)
class ImageBatch:
    images: Tensor
    rays: Tensor
    depth: Tensor

    def to(self, device: str) -> "ImageBatch":
        return ImageBatch(self.images.to(device), self.rays.to(device), self.depth.to(device))


class Stream:
    def __init__(
        self,
        samples: Samples,
        pixels: int,
        backbone: Backbone,
        settings: LearnSettings,
        crops: bool,
    ) -> None:
        self.samples, self.profile = samples, Profile.of(samples)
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
            random = np.random.default_rng([self._seed, 1, position])
            views.append(
                make_view(sample, self.size, random, self._augmentation, random.random() < 0.5)
            )
        return ImageBatch(
            torch.from_numpy(np.stack([view.image for view in views])),
            torch.from_numpy(np.stack([rays(view.camera, self._cell) for view in views])),
            torch.from_numpy(np.stack([view.depth for view in views])),
        )
