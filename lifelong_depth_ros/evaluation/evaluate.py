"""Scoring an estimator on a source."""

import base64
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.evaluation.panels import encoded, panel, view_from_above
from lifelong_depth_ros.inference.estimator import Estimator
from lifelong_depth_ros.metrics import OBSTACLES, Average, Scores, score_image
from lifelong_depth_ros.sensors.frames import Frame, Labelled
from lifelong_depth_ros.settings import ObstacleSettings
from lifelong_depth_ros.sources.prefetch import prefetched
from lifelong_depth_ros.sources.source import Source, skipping_bad

UNKNOWN = "(unknown)"


@dataclass(frozen=True)
class Evaluation:
    source: str
    frames: int
    scores: Scores
    environments: dict[str, int]  # frames that each head answered
    panels: list[str]  # JPEG in base64
    views_from_above: list[str]  # one for each panel; empty without a mounting
    warnings: dict[str, int]  # frames that got each

    def summary(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "frames": self.frames,
            **self.scores,
            "environments": self.environments,
            "warnings": self.warnings,
        }


def with_truth(item: Labelled) -> tuple[Frame, Array]:
    frame = item.frame()
    return frame, item.labels(frame.camera)


def _base64(picture: Array) -> str:
    return base64.b64encode(encoded(picture)).decode()


def evaluate(
    estimator: Estimator, source: Source, panels: int = 0, obstacles: ObstacleSettings = OBSTACLES
) -> Evaluation:
    average, used, pictures = Average(), Counter[str](), list[str]()
    views, warnings = list[str](), Counter[str]()
    estimator.reset()
    results = prefetched(
        (frame, truth, estimator.estimate_frame(frame))
        for frame, truth in prefetched(skipping_bad(with_truth, source.labelled()))
    )
    for index, (frame, truth, estimate) in enumerate(
        tqdm(results, "evaluating", len(source), disable=None, leave=False)
    ):
        assert estimate.uncertainty is not None
        average.add(
            score_image(estimate.depth, estimate.uncertainty, truth, frame.camera, obstacles)
        )
        used[estimate.environment or UNKNOWN] += 1
        warnings.update(filter(None, [estimate.warning]))
        if len(pictures) < panels and index * panels >= len(pictures) * len(source):
            pictures.append(_base64(panel(frame, truth, estimate.depth, estimate.uncertainty)))
            above = view_from_above(frame.camera, truth, estimate.depth, obstacles)
            views.append("" if above is None else _base64(above))
    if not average.frames:
        why = next(skipping_bad(Labelled.why_no_labels, source.labelled()))
        raise DepthError(f"No image in {source.path} has labels. {why}")
    return Evaluation(
        str(source.path), average.frames, average.scores(), dict(used), pictures, views, warnings
    )
