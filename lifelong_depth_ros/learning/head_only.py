"""The default strategy: only the environment's light head trains, on cached features."""

import copy
import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning import losses, team
from lifelong_depth_ros.learning.feature_cache import FeatureCache
from lifelong_depth_ros.learning.muon import Muon
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.progress import Report, evenly
from lifelong_depth_ros.learning.trainer import Strategy, half_precision, has_bf16
from lifelong_depth_ros.model.base import Head
from lifelong_depth_ros.model.dinov2 import LightHead
from lifelong_depth_ros.model.routing import unit_length

BATCH = 16
CACHED_PIXELS = 2400 * 224 * 168  # about 1.4 GB of features
MAX_SAMPLES = 4000
BORROWED_SAMPLES = 100
FRESH_RATE, CONTINUED_RATE = 3e-3, 1.5e-3
CONSISTENCY = 0.15


def _dropout_for(keys: Array) -> float:
    """On a short drive the head would recognise each place and recall its depth.

    Hiding features prevents that, but only slows it down where all samples differ.
    """
    units = unit_length(keys)
    similarity = units @ units.T
    np.fill_diagonal(similarity, -1)
    spacing = 1 - float(np.median(similarity.max(1)))
    return float(np.interp(spacing, (0.04, 0.09), (0.3, 0.0)))


class HeadOnly(Strategy):
    """From a starting head, the paper's consistency and replay apply to the head."""

    def __init__(self, plan: Plan, head: Head, deadline: float, report: Report) -> None:
        self._plan, self._device = plan, plan.compute.device
        self.network = head.to(self._device)
        self._teacher = copy.deepcopy(head) if plan.start else None
        new = evenly(plan.train, MAX_SAMPLES)
        if plan.current:
            replayed = plan.current.replay
        else:
            replayed = (
                evenly(plan.start.replay, min(BORROWED_SAMPLES, len(new) // 2))
                if plan.start
                else []
            )
        count = len(new) + len(replayed)
        views = min(max(round(CACHED_PIXELS / plan.pixels / count), 2), 2 if plan.start else 4)
        halfway = (time.monotonic() + deadline) / 2
        self._cache = FeatureCache(plan, new + replayed, views, halfway, report)
        self.keys = self._cache.keys[: len(new)] if len(new) == len(plan.train) else None

        if isinstance(head, LightHead):
            head.train().dropout = _dropout_for(self._cache.keys)

        is_new = np.array(self._cache.owners) < len(new)
        new_share = max(is_new.mean(), 1 / 3)
        weights = np.where(
            is_new, new_share / is_new.sum(), (1 - new_share) / max(1, (~is_new).sum())
        )
        self._weights = weights / weights.sum()
        usual = 40 + count // 2 if plan.start else 120 + count * 5 // 8
        self.steps = usual if plan.trains_encoder else plan.settings.steps or usual
        self.optimiser = Muon(head.parameters(), CONTINUED_RATE if plan.start else FRESH_RATE)

    def batches(self, first_step: int) -> Iterator[dict[str, Tensor]]:
        for step in range(first_step, self.steps):
            random = np.random.default_rng([self._plan.settings.seed, step, team.rank()])
            yield self._cache.rows(
                random.choice(len(self._weights), math.ceil(BATCH / team.size()), p=self._weights)
            )

    def _maps(
        self, head: torch.nn.Module, batch: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        with half_precision(self._device):
            features = batch["features"] if has_bf16(self._device) else batch["features"].float()
            maps: tuple[Tensor, Tensor, Tensor] = head(features, batch["rays"])
        return maps

    def losses(self, batch: dict[str, Tensor]) -> Iterator[Tensor]:
        log_depth, log_sigma, support = self._maps(self.network, batch)
        both = torch.stack([log_depth, log_sigma], 1)
        at_labels = functional.grid_sample(
            both, batch["points"], padding_mode="border", align_corners=False
        )
        loss = losses.log_depth_error(at_labels[:, 0, 0] - batch["log_depth"], at_labels[:, 1, 0])
        reached = batch["reached"].float()
        if self._teacher is not None:
            with torch.no_grad():
                old_depth, old_sigma, old_support = self._maps(self._teacher, batch)
            # Where no label reaches, the teacher alone keeps the head from inventing depth.
            trust = torch.where(reached > 0, CONSISTENCY, 1.0) * old_support.sigmoid()
            loss = loss + losses.shape_consistency(log_depth, old_depth, trust)
            loss = loss + 0.03 * (trust * (log_sigma - old_sigma).abs()).mean()
            # Rows outside the sensor's view stay as they were; inside it, no return means unknown.
            reached = torch.where(reached.amax(2, keepdim=True) > 0, reached, old_support.sigmoid())
        yield loss + losses.support(support, reached)
