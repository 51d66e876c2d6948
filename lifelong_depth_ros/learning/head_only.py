"""The default strategy: only the environment's light head trains, on cached features."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lifelong_depth_ros.learning import losses, team
from lifelong_depth_ros.learning.epochs import draw
from lifelong_depth_ros.learning.feature_cache import FeatureCache
from lifelong_depth_ros.learning.muon import Muon
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.progress import Report, evenly
from lifelong_depth_ros.learning.trainer import Strategy, half_precision, has_bf16
from lifelong_depth_ros.model.base import Head
from lifelong_depth_ros.model.head import LightHead

BATCH = 16
CACHED_PIXELS = 90e6  # about 1.4 GB of features
MAX_SAMPLES = 4000
BORROWED_SAMPLES = 100
RATE, REVISIT_RATE = 4e-3, 1.5e-3
CONSISTENCY = 0.1


class HeadOnly(Strategy):
    """From a starting head, the paper's consistency and replay apply to the head."""

    def __init__(self, plan: Plan, head: Head, deadline: float, report: Report) -> None:
        self._plan, self._device = plan, plan.compute.device
        self.network = head.to(self._device)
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

        if plan.start:
            self._cache.add_column("teacher", self._first_answers)
        if isinstance(head, LightHead):
            head.train().dropout = self._cache.variety.dropout

        is_new = np.array(self._cache.owners) < len(new)
        # New views are repeated until they make up about a third of an epoch.
        repeats = max(1, round((~is_new).sum() / (2 * is_new.sum())))
        self._epoch = np.repeat(np.arange(len(is_new)), np.where(is_new, repeats, 1))
        is_quick = plan.start and not self._cache.variety.dropout
        usual = 40 + count // 2 if is_quick else 120 + count * 5 // 8
        self.steps = usual if plan.trains_encoder else plan.settings.steps or usual
        is_revisit = plan.current and plan.start is plan.current
        self.optimiser = Muon(head.parameters(), REVISIT_RATE if is_revisit else RATE)

    def batches(self, first_step: int) -> Iterator[dict[str, Tensor]]:
        seed = self._plan.settings.seed
        for step in range(first_step, self.steps):
            chosen = self._epoch[list(draw(seed, step, BATCH, len(self._epoch)).values())]
            random = np.random.default_rng([seed, step, team.rank()])
            yield self._cache.variety.varied(self._cache.rows(chosen), random)

    @torch.no_grad()
    def _first_answers(self, batch: dict[str, Tensor]) -> Tensor:
        """The starting head's maps. Depth is without the lens, so that views can be spliced."""
        log_depth, *others = self._maps(batch)
        return torch.stack([log_depth - batch["rays"][:, 2, :1, :1], *others], 1).half()

    def _maps(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        with half_precision(self._device):
            features = batch["features"] if has_bf16(self._device) else batch["features"].float()
            maps: tuple[Tensor, Tensor, Tensor] = self.network(features, batch["rays"])
        return maps

    def losses(self, batch: dict[str, Tensor]) -> Iterator[Tensor]:
        log_depth, log_sigma, support = self._maps(batch)
        both = torch.stack([log_depth, log_sigma], 1)
        at_labels = functional.grid_sample(
            both, batch["points"], padding_mode="border", align_corners=False
        )
        error = at_labels[:, 0, 0] - batch["log_depth"]
        loss = losses.log_depth_error(error, at_labels[:, 1, 0], batch["counted"])
        reached = batch["reached"].float()
        # A rolled view lacks labels where the sensor never looked, which says nothing.
        telling = torch.where(batch["upright"], 1.0, reached)
        if "teacher" in batch:
            old_depth, old_sigma, old_support = batch["teacher"].float().unbind(1)
            # Where no label reaches, the teacher alone keeps the head from inventing depth.
            trust = CONSISTENCY * old_support.sigmoid()
            loss = loss + losses.shape_consistency(log_depth, old_depth, trust)
            loss = loss + 0.03 * (trust * (log_sigma - old_sigma).abs()).mean()
            # Rows outside the sensor's view stay as they were; inside it, no return means unknown.
            reached = torch.where(reached.amax(2, keepdim=True) > 0, reached, old_support.sigmoid())
        yield loss + losses.support(support, reached, telling)
