"""What every way of learning an environment offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.engines.pool import EnginePool
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.learning.dataset import Dataset, Profile, Samples
from lifelong_depth_ros.learning.start import Nearest, Start, StoredEnvironment
from lifelong_depth_ros.learning.trainer import Budget
from lifelong_depth_ros.model.backbones import class_named
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.settings import AUTO, LearnSettings
from lifelong_depth_ros.store.models import unknown_environment

MAX_TEACHER_SCALE = 2.0


@dataclass(frozen=True)
class Trained:
    encoder: EncoderSource
    heads: Sequence[Tensors]  # the best on held-out samples is taken
    samples: Samples  # the new ones that it has learned from
    completion: float  # the share of the training that fitted into the budget
    embeddings: Array | None = None  # of `samples`, if training came by them
    other_heads: Sequence[Tensors] = ()  # in the order of the start's others
    # Trains one of `heads` a little on further samples. Gives that head, and their embeddings.
    learn_more: Callable[[Tensors, Samples], tuple[Tensors, Array]] | None = None


class Method:
    enforced = True  # whether a candidate that fails a check is refused
    default_budget_s = 600.0
    borrows = True  # whether a new environment may start from the nearest head
    trusts_scale = True  # whether that head's metres can expose labels in a wrong unit

    def __init__(
        self, pretrained: EncoderSource, settings: LearnSettings, pool: EnginePool
    ) -> None:
        self.pretrained, self.backbone = pretrained, pretrained.backbone
        self.settings, self.pool = settings, pool

    @staticmethod
    def of(pretrained: EncoderSource, settings: LearnSettings, pool: EnginePool) -> "Method":
        default, paper = pretrained.backbone.methods
        is_default = (settings.strategy, settings.preset) == ("freeze", "default")
        method: Method = class_named(default if is_default else paper)(pretrained, settings, pool)
        return method

    def choose_start(
        self,
        name: str,
        stored: Mapping[str, StoredEnvironment],
        nearest: Nearest | None,
        profile: Profile,
    ) -> Start:
        wanted, previous = self.settings.start_from, stored.get(name)
        if wanted not in (AUTO, "none", *stored):
            raise unknown_environment(wanted, stored)
        teacher = previous if wanted == AUTO else stored.get(wanted)
        alike = [item for item in stored.values() if item.record.backbone == self.backbone.name]
        if teacher and teacher not in alike:
            raise DepthError(
                f"{wanted!r} is a head for another encoder, so it cannot be the start."
            )
        if not (nearest and nearest.stored in alike and wanted == AUTO and self.borrows):
            nearest = None
        if nearest and 1 / MAX_TEACHER_SCALE < (nearest.scale or 0) < MAX_TEACHER_SCALE:
            teacher = teacher or nearest.stored
        encoder = teacher.model.encoder if teacher else self.newest_encoder(stored)
        # Even a head for other scenes knows shapes, which makes it a better start than noise.
        first = teacher or (nearest.stored if nearest else None)
        weights = first.model.environment.head if first and first.model.encoder == encoder else None
        pixels = self.default_pixels(profile)
        if self.settings.quality != AUTO:
            pixels = self.backbone.pixels_for(self.settings.quality)
        elif previous:
            pixels = previous.model.pixels
        return Start(encoder, pixels, previous, teacher, weights)

    def newest_encoder(self, stored: Mapping[str, StoredEnvironment]) -> EncoderSource:
        oldest_first = sorted(stored.values(), key=lambda item: item.record.version)
        encoders = [self.pretrained, *(item.model.encoder for item in oldest_first)]
        return [encoder for encoder in encoders if encoder.backbone == self.backbone][-1]

    def default_pixels(self, profile: Profile) -> int:
        return self.backbone.pixels_for("default")

    def protection(self, profile: Profile) -> float:
        """The paper's lambda, by which later runs of its strategies weigh this environment."""
        return self.settings.protection or 1.0

    def train(self, dataset: Dataset, start: Start, budget: Budget) -> Trained:
        raise NotImplementedError
