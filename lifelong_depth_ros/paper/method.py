"""The paper's strategies as methods, on its own network and on a transformer."""

import math
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lifelong_depth_ros.arrays import evenly
from lifelong_depth_ros.engines.pool import EnginePool
from lifelong_depth_ros.engines.ranges import measure_ranges
from lifelong_depth_ros.learning.dataset import Dataset, Profile
from lifelong_depth_ros.learning.head_training import HeadTraining
from lifelong_depth_ros.learning.method import Method, Trained
from lifelong_depth_ros.learning.start import Nearest, Start, StoredEnvironment
from lifelong_depth_ros.learning.trainer import Budget
from lifelong_depth_ros.model.networks import WEIGHTS_PREFIX, weights_of
from lifelong_depth_ros.model.rays import log_focal
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.paper import distributed
from lifelong_depth_ros.paper.networks import Network, OnResnet, OnTransformer
from lifelong_depth_ros.paper.resnet import PaperHead
from lifelong_depth_ros.paper.strategies import STRATEGIES, Finetune, Setup, Task
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import LearnSettings
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import write_atomically

INDOOR_PROTECTION, OUTDOOR_PROTECTION = 10.0, 100.0
TRIAL_STEPS = 50  # a run with fewer only tries things out, so its head gets no more
HEAD_SHARE = 0.4  # of the time, for a transformer's head before the encoder joins


class PaperMethod(Method):
    network: Network

    def __init__(
        self, pretrained: EncoderSource, settings: LearnSettings, pool: EnginePool
    ) -> None:
        self.strategy, self.exact = STRATEGIES[settings.strategy], settings.preset == "paper"
        if self.strategy.starts_afresh:
            settings = replace(settings, start_from="none")
        super().__init__(pretrained, settings, pool)
        self.enforced = not self.strategy.is_baseline
        if self.exact:
            self.borrows, self.default_budget_s = False, math.inf

    def protection(self, profile: Profile) -> float:
        by_range = OUTDOOR_PROTECTION if profile.outdoors else INDOOR_PROTECTION
        return self.settings.protection or (by_range if self.exact else super().protection(profile))

    def choose_start(
        self,
        name: str,
        stored: Mapping[str, StoredEnvironment],
        nearest: Nearest | None,
        profile: Profile,
    ) -> Start:
        start, strategy = super().choose_start(name, stored, nearest, profile), self.strategy
        if strategy.starts_afresh:
            start = replace(start, encoder=self.pretrained)
        elif strategy.trains_encoder and start.teacher and start.teacher is not start.previous:
            start = replace(start, encoder=self.newest_encoder(stored))
        others = (
            item
            for item in stored.values()
            if item.name != name
            and item.record.backbone == self.backbone.name
            and strategy.moves(item.model.encoder == start.encoder)
        )
        return replace(start, others=tuple(o for o in others if o.replay and o.held_out))

    def _train_network(
        self, strategy: type[Finetune], dataset: Dataset, start: Start, budget: Budget
    ) -> Trained:
        """`start.first_weights` are those of the new head."""
        assert start.first_weights is not None
        own = Task(
            start.first_weights,
            [*dataset.train, *dataset.replay],
            start.pixels,
            mounting=dataset.profile.mounting,
        )
        others = [
            Task(
                old.model.environment.head,
                old.replay,
                old.model.pixels,
                old.record.protection,
                old.model.environment.mounting,
            )
            for old in start.others
        ]
        setup = Setup(self.settings, self.network, start.encoder, own, others)
        objective = distributed.lead(strategy, setup, self.pool.device)
        completion = objective.train(budget)
        encoder = start.encoder
        if strategy.trains_encoder:
            encoder = self._saved_encoder(objective, budget.checkpoint)
        heads = [weights_of(head) for head in (objective.head, *objective.old_heads)]
        return self._uniform(
            Trained(encoder, heads[:1], dataset.train, completion, None, heads[1:])
        )

    def _uniform(self, trained: Trained) -> Trained:
        """The preset draws replay samples at random, and never learns the recording's end."""
        if not self.exact:
            return trained
        order = np.random.default_rng(self.settings.seed).permutation(len(trained.samples))
        samples = [trained.samples[index] for index in order]
        return replace(trained, samples=samples, embeddings=None, learn_more=None)

    def _saved_encoder(self, objective: Finetune, checkpoint: Path | None) -> EncoderSource:
        """Engines are built from files, so it waits beside the checkpoints until it is judged."""
        encoder, size = objective.encoder.eval(), objective.stream.size
        samples = evenly(objective.stream.samples, 16)
        samples += [item for old in objective.old_streams for item in evenly(old.samples, 8)]
        ranges = measure_ranges(encoder, (resize(item.sample().image, size) for item in samples))
        data = tensors.encode(tensors.prefixed(weights_of(encoder), WEIGHTS_PREFIX) | ranges)
        folder = checkpoint.parent if checkpoint else Path(tempfile.mkdtemp())
        write_atomically(path := folder / f"{tensors.digest(data)}.safetensors", data)
        return replace(self.pretrained, trained_file=str(path))


class TransformerMethod(PaperMethod):
    network = OnTransformer()

    def train(self, dataset: Dataset, start: Start, budget: Budget) -> Trained:
        if not self.strategy.trains_encoder:
            head_training = HeadTraining(self.pretrained, self.settings, self.pool)
            return self._uniform(head_training.train(dataset, start, budget))
        # An untrained head would wreck a pretrained encoder, so the head always goes first.
        steps = self.settings.steps if self.settings.steps < TRIAL_STEPS else 0
        now, settings = time.monotonic(), replace(self.settings, steps=steps)
        first = Budget(
            now + HEAD_SHARE * (budget.deadline - now),
            lambda phase, done: budget.report("encoding", done if phase == "encoding" else 1.0),
            budget.checkpoint and budget.checkpoint.with_suffix(".head"),
        )
        head = (
            HeadTraining(self.pretrained, settings, self.pool).train(dataset, start, first).heads[0]
        )
        return self._train_network(
            self.strategy, dataset, replace(start, first_weights=head), budget
        )


class ResnetMethod(PaperMethod):
    network = OnResnet()
    borrows = trusts_scale = False

    def default_pixels(self, profile: Profile) -> int:
        if self.exact and profile.outdoors:  # KITTI is not shrunk
            return profile.camera.width * profile.camera.height
        return super().default_pixels(profile)

    def train(self, dataset: Dataset, start: Start, budget: Budget) -> Trained:
        torch.manual_seed(self.settings.seed)
        head, profile = PaperHead(), dataset.profile
        if start.first_weights:
            head.load_state_dict({k: torch.tensor(v) for k, v in start.first_weights.items()})
        camera = profile.camera.resized(
            *self.backbone.input_size(profile.camera.size, start.pixels)
        )
        top_ray = -math.inf if self.strategy.shares_head else profile.top_ray
        head.start_at(profile.median_m, log_focal(camera), top_ray)
        if start.teacher is None and not self.exact:
            head.start_near_median()
        # The fusion layers start random, so even a frozen encoder trains with its first place.
        is_untrained = not (self.strategy.trains_encoder or start.encoder.trained_file)
        strategy = Finetune if is_untrained else self.strategy
        start = replace(start, first_weights=weights_of(head))
        return self._train_network(strategy, dataset, start, budget)
