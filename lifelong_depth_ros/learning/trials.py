"""Running heads on labelled samples with the engine that will serve them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.engines.base import Engine
from lifelong_depth_ros.engines.pool import EnginePool
from lifelong_depth_ros.learning.views import in_parallel, label_points
from lifelong_depth_ros.metrics import Average, Scores, score_pixels
from lifelong_depth_ros.model.metres import Maps, to_metres
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.model.routing import nearest_distance, unit_length
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Sample, SampleSource
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import ComputeSettings
from lifelong_depth_ros.store.environments import Environment

POINTS = 3000


@dataclass(frozen=True)
class Trial:
    """One head's answer for one sample, and some of that sample's labels."""

    maps: Maps
    key: Array
    camera: Camera
    rows: Array
    columns: Array
    truth: Array

    def at_labels(self, layers: Array) -> Array:
        """The values of (..., h, w) maps of any resolution at the labelled pixels."""
        height, width = layers.shape[-2:]
        rows = (2 * self.rows + 1) * height // (2 * self.camera.height)
        return layers[..., rows, (2 * self.columns + 1) * width // (2 * self.camera.width)]


class Bench:
    """One encoder, at any input size."""

    def __init__(self, source: EncoderSource, compute: ComputeSettings) -> None:
        self.source, self.backbone = source, source.backbone
        self._pool = EnginePool(compute)

    def engine(self, size: tuple[int, int]) -> Engine:
        return self._pool.get(self.source, size)

    def _encoded(
        self, samples: Sequence[SampleSource], pixels: int
    ) -> Iterator[tuple[Sample, Engine, Camera, Array]]:
        for sample in in_parallel(lambda source: source.sample(), samples):
            size = self.backbone.input_size(sample.camera.size, pixels)
            engine = self.engine(size)
            yield (
                sample,
                engine,
                sample.camera.resized(*size),
                engine.encode(resize(sample.image, size)),
            )

    def keys(self, samples: Sequence[SampleSource], pixels: int) -> Array:
        return np.array([key for *_, key in self._encoded(samples, pixels)])

    def trials(
        self, heads: Sequence[Environment], samples: Sequence[SampleSource], pixels: int
    ) -> list[list[Trial]]:
        """For each head, a trial of each sample that has labels. Each image is encoded once."""
        found: list[list[Trial]] = [[] for _ in heads]
        random = np.random.default_rng(0)
        for sample, engine, camera, key in self._encoded(samples, pixels):
            rows, columns = label_points(sample.depth, POINTS, random)
            for trials, head in zip(found, heads, strict=True) if len(rows) else ():
                maps = engine.decode(head.head, rays(camera, self.backbone.cell), with_sigma=True)
                trials.append(
                    Trial(maps, key, sample.camera, rows, columns, sample.depth[rows, columns])
                )
        return found

    def distance(self, environment: Environment, key: Array) -> float:
        return nearest_distance(environment.keys, unit_length(key)) / self.backbone.unknown_distance

    def answers(self, environment: Environment, trial: Trial) -> tuple[Array, Array]:
        """Depth and sigma at the trial's labels, as the estimator would give them."""
        distance = self.distance(environment, trial.key)
        depth, sigma = to_metres(
            trial.maps,
            environment.calibration,
            distance,
            trial.camera.size,
            self.backbone.sharp_edges,
        )
        assert sigma is not None
        return trial.at_labels(depth), trial.at_labels(sigma)

    def scores(self, environment: Environment, trials: Sequence[Trial]) -> Scores:
        average = Average()
        for trial in trials:
            average.add(score_pixels(*self.answers(environment, trial), trial.truth))
        return average.scores()


@dataclass(frozen=True)
class Tried:
    """An environment, with its trials on some samples."""

    bench: Bench
    environment: Environment
    trials: list[Trial]

    @cached_property
    def scores(self) -> Scores:
        return self.bench.scores(self.environment, self.trials)
