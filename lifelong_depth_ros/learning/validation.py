"""Running models on labelled samples, with the engines that will serve them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.engines.pool import EnginePool
from lifelong_depth_ros.learning.dataset import Samples
from lifelong_depth_ros.learning.views import in_parallel, label_points
from lifelong_depth_ros.metrics import Average, Scores, score_obstacles, score_pixels
from lifelong_depth_ros.model.metres import Maps, depth_at, relative_sigma, sigma_cues
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.model.routing import nearest_distance, unit_length
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.frames import Sample
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import ObstacleSettings
from lifelong_depth_ros.store.environments import Environment

POINTS = 3000


@dataclass(frozen=True)
class Model:
    environment: Environment
    encoder: EncoderSource
    pixels: int


@dataclass(frozen=True)
class Labels:
    """Some of one sample's labels."""

    camera: Camera
    rows: Array
    columns: Array
    truth: Array
    visit: int  # the version that added the sample; 0 if it is new

    def pick(self, layers: Array) -> Array:
        """The values of (..., h, w) maps of any resolution at the labelled pixels."""
        height, width = layers.shape[-2:]
        rows = (2 * self.rows + 1) * height // (2 * self.camera.height)
        return layers[..., rows, (2 * self.columns + 1) * width // (2 * self.camera.width)]


@dataclass(frozen=True)
class Prediction:
    labels: Labels
    maps: Maps
    depth: Array  # at the labels, as the estimator would give it
    embedding: Array


@dataclass(frozen=True)
class Validation:
    """One model, with its predictions for some samples."""

    model: Model
    predictions: list[Prediction]
    obstacles: ObstacleSettings

    def distance(self, prediction: Prediction) -> float:
        """From the nearest learned view, with 1 as the edge of the known."""
        distance = nearest_distance(
            self.model.environment.embeddings, unit_length(prediction.embedding)
        )
        return distance / self.model.encoder.backbone.unknown_distance

    def cues(self, prediction: Prediction) -> Array:
        return sigma_cues(prediction.maps, self.distance(prediction))

    @cached_property
    def scores(self) -> Scores:
        average, calibration = Average(), self.model.environment.calibration
        for item in self.predictions:
            labels = item.labels
            sigma = item.depth * relative_sigma(labels.pick(self.cues(item)), calibration)
            where = labels.columns, labels.rows, labels.camera, self.obstacles
            average.add(
                score_pixels(item.depth, sigma, labels.truth)
                | score_obstacles(item.depth, labels.truth, *where)
            )
        return average.scores()

    def where(self, wanted: Callable[[int], bool]) -> "Validation":
        """On the samples of some visits only."""
        return replace(self, predictions=[p for p in self.predictions if wanted(p.labels.visit)])

    @cached_property
    def new(self) -> "Validation":
        return self.where(lambda visit: not visit)

    @cached_property
    def visits(self) -> "dict[int, Validation]":
        numbers = sorted({item.labels.visit for item in self.predictions})
        return {number: self.where(number.__eq__) for number in numbers}

    def changed(self, **parts: Any) -> "Validation":
        """With another calibration or other learned views, neither of which changes depth."""
        environment = replace(self.model.environment, **parts)
        return replace(self, model=replace(self.model, environment=environment))


@dataclass(frozen=True)
class Validator:
    pool: EnginePool
    obstacles: ObstacleSettings

    def embeddings(self, encoder: EncoderSource, pixels: int, samples: Samples) -> Array:
        def embed(sample: Sample) -> Array:
            size = encoder.backbone.input_size(sample.camera.size, pixels)
            return self.pool.get(encoder, size).encode(resize(sample.image, size))

        return np.array([embed(sample) for sample in _read(samples)])

    def validate(
        self, models: Sequence[Model], new: Samples, kept: Samples = ()
    ) -> list[Validation]:
        """Models that share an encoder and a resolution share each image's pass through it."""
        found = [Validation(model, [], self.obstacles) for model in models]
        visits = [0] * len(new) + [getattr(source, "visit", 0) for source in kept]
        random = np.random.default_rng(0)
        for sample, visit in zip(_read([*new, *kept]), visits, strict=True):
            rows, columns = label_points(sample.depth, POINTS, random)
            labels = Labels(sample.camera, rows, columns, sample.depth[rows, columns], visit)
            embeddings = {}
            for validation in found if len(rows) else ():
                model, backbone = validation.model, validation.model.encoder.backbone
                size = backbone.input_size(sample.camera.size, model.pixels)
                engine = self.pool.get(model.encoder, size)
                if engine not in embeddings:
                    embeddings[engine] = engine.encode(resize(sample.image, size))
                grid = rays(sample.camera.resized(*size), backbone.cell)
                maps = engine.decode(model.environment.head, grid, with_sigma=True)
                depth = labels.pick(depth_at(maps, sample.camera.size, backbone.sharp_edges))
                validation.predictions.append(Prediction(labels, maps, depth, embeddings[engine]))
        return found


def _read(samples: Samples) -> Iterator[Sample]:
    return in_parallel(lambda source: source.sample(), samples)
