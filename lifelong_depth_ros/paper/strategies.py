"""Lifelong-MonoDepth and its baselines: the strategies that run the encoder at every step."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.learning import losses
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.trainer import Strategy, half_precision
from lifelong_depth_ros.learning.views import in_parallel
from lifelong_depth_ros.model.base import Head
from lifelong_depth_ros.model.networks import load_encoder, load_head
from lifelong_depth_ros.paper.resnet import PaperHead
from lifelong_depth_ros.paper.streams import BATCH, Batch, Stream
from lifelong_depth_ros.store.records import PRETRAINED

EPOCHS = 20
PAPER_RATE = PAPER_WEIGHT_DECAY = 1e-4
FISHER_BATCHES = 12

Batches = list[Batch]  # this environment's, then one for each other that is replayed


class Finetune(Strategy):
    """Trains on the new environment with no protection. `single` is this from a fresh start."""

    replays = False

    def __init__(self, plan: Plan, head: Head, device: str) -> None:
        self.plan, self.device = plan, device
        self.exact = plan.settings.preset == "paper"
        self.encoder, self.head = load_encoder(plan.bench(plan.encoder).source), head
        self.old_heads = [load_head(plan.backbone, old.environment.head) for old in plan.others]
        self.network = nn.ModuleList([self.encoder, head, *self.old_heads])
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        own = plan.train + (plan.current.replay if plan.current else [])
        self.stream = Stream(plan, own, plan.pixels)
        self.old_streams = [Stream(plan, old.replay, old.record.pixels) for old in plan.others]
        self.steps = plan.settings.steps or EPOCHS * math.ceil(len(own) / BATCH)
        self.max_gradient_norm = 0.0 if self.exact else 5.0
        self.optimiser = torch.optim.Adam(
            self.parameter_groups(),
            PAPER_RATE,
            weight_decay=PAPER_WEIGHT_DECAY * self.exact,
            fused=True,
        )
        head.train()
        # Batches of different environments would each be normalised by their own statistics, but
        # inference has only one set. So, the paper's recipe aside, trained statistics stay fixed.
        self.encoder.train(self.exact or plan.encoder == PRETRAINED)

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self.exact:
            return [{"params": list(self.network.parameters())}]
        old = [parameter for head in self.old_heads for parameter in head.parameters()]
        shared = [*self.encoder.parameters(), *old]
        if not isinstance(self.head, PaperHead):
            return [
                {"params": shared, "lr": 1e-5},
                {"params": list(self.head.parameters()), "lr": 2e-4},
            ]
        # The last layer gives metres, so its steps must be as large as the scene.
        last = list(self.head.depth[-1].parameters())
        rest = [p for p in self.head.parameters() if all(p is not q for q in last)]
        return [
            {"params": shared, "lr": 3e-4 if self.plan.encoder == PRETRAINED else 1e-4},
            {"params": rest, "lr": 5e-4},
            {"params": last, "lr": 2e-4 * self.plan.profile.median_m},
        ]

    def rate(self, step: int, done: float) -> float:
        return 0.5 ** math.floor(done * EPOCHS / 5) if self.exact else super().rate(step, done)

    def batches(self, first_step: int) -> Iterator[Batches]:
        streams = [self.stream, *(self.old_streams if self.replays else ())]
        for batches in in_parallel(
            lambda step: [stream.batch(step) for stream in streams], range(first_step, self.steps)
        ):
            yield [batch.to(self.device) for batch in batches]

    def features(self, batch: Batch, encoder: nn.Module | None = None) -> Tensor:
        with half_precision(self.device):
            features: Tensor = (encoder or self.encoder)(batch.images)[0]
        return features

    def outputs(self, head: Head, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        with half_precision(self.device):
            depth, s = head.depth_and_s(features, batch.rays)
        if depth.shape != batch.depth.shape:
            both = torch.stack([depth, s], 1)
            depth, s = functional.interpolate(both, batch.depth.shape[1:], mode="bilinear").unbind(
                1
            )
        return depth, None if self.plan.settings.without == "uncertainty" else s

    def fit(self, head: Head, features: Tensor, batch: Batch) -> Tensor:
        loss = losses.uncertainty_aware(*self.outputs(head, features, batch), batch.depth)
        if isinstance(head, PaperHead):
            return loss
        with half_precision(self.device):
            logit = head(features, batch.rays)[2]
        # Weighted up to match the paper's loss, whose gradients are far larger than L1's.
        return loss + 20 * losses.support(logit, losses.reached(batch.depth, logit.shape[1:]))

    def losses(self, batch: Batches) -> Iterator[Tensor]:
        yield self.fit(self.head, self.features(batch[0]), batch[0])


class Freeze(Finetune):
    """The paper's FAL: only the new head changes."""

    def __init__(self, plan: Plan, head: Head, device: str) -> None:
        super().__init__(plan, head, device)
        self.encoder.eval().requires_grad_(False)


class Joint(Finetune):
    """One head for all, with a batch from every environment in each step."""

    replays = True

    def __init__(self, plan: Plan, head: Head, device: str) -> None:
        super().__init__(plan, head, device)
        self.old_heads = [head] * len(plan.others)
        if isinstance(head, PaperHead):
            head.start_at(plan.profile.median_m, float(head.log_focal), -math.inf)

    def rate(self, step: int, done: float) -> float:
        self.network.train(self.exact or done < 0.3)
        return super().rate(step, done)

    def losses(self, batch: Batches) -> Iterator[Tensor]:
        for part in batch:
            yield self.fit(self.head, self.features(part), part)


class Ewc(Finetune):
    """Fine-tuning with a penalty on moving the weights that old environments need."""

    def __init__(self, plan: Plan, head: Head, device: str) -> None:
        super().__init__(plan, head, device)
        self.shared = list(self.encoder.parameters())
        self.anchors = [parameter.detach().clone() for parameter in self.shared]
        self.importances = [torch.zeros_like(parameter) for parameter in self.shared]
        was_training = self.encoder.training
        self.encoder.eval()
        for old, old_head, stream in zip(
            plan.others, self.old_heads, self.old_streams, strict=True
        ):
            for step in range(FISHER_BATCHES):
                batch = stream.batch(step).to(device)
                loss = self.fit(old_head, self.features(batch), batch)
                # A batch's squared gradient is about 1 / BATCH of its samples' mean square.
                weight = old.record.protection * len(batch.images) / FISHER_BATCHES
                gradients = torch.autograd.grad(loss, self.shared)
                for importance, gradient in zip(self.importances, gradients, strict=True):
                    importance += weight * gradient.square()
        self.encoder.train(was_training)

    def losses(self, batch: Batches) -> Iterator[Tensor]:
        yield from super().losses(batch)
        yield losses.elastic_penalty(self.shared, self.anchors, self.importances)


class Lifelong(Finetune):
    """The paper's method: old heads must agree with their former selves, and old samples return."""

    def __init__(self, plan: Plan, head: Head, device: str) -> None:
        super().__init__(plan, head, device)
        self.replays = plan.settings.without != "replay"
        self.teachers = (
            copy.deepcopy(self.old_heads) if plan.settings.without != "consistency" else []
        )
        self.teacher_encoder = copy.deepcopy(self.encoder).eval() if self.teachers else None
        self.protections = [old.record.protection for old in plan.others]

    def losses(self, batch: Batches) -> Iterator[Tensor]:
        new, *replayed = batch
        with torch.no_grad():
            before = self.features(new, self.teacher_encoder) if self.teachers else new.images
            targets = [self.outputs(teacher, before, new) for teacher in self.teachers]
        features = self.features(new)
        loss = self.fit(self.head, features, new)
        for head, target, protection in zip(
            self.old_heads, targets, self.protections, strict=False
        ):
            loss = loss + protection * losses.consistency(
                *self.outputs(head, features, new), *target
            )
        yield loss
        for head, old, protection in zip(self.old_heads, replayed, self.protections, strict=False):
            yield protection * self.fit(head, self.features(old), old)


BY_NAME: dict[str, type[Finetune]] = {
    "single": Finetune,
    "finetune": Finetune,
    "freeze": Freeze,
    "joint": Joint,
    "ewc": Ewc,
    "lifelong": Lifelong,
}
