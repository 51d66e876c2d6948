"""Accuracy of depth and of its error bars: per image, then averaged, never scale-aligned."""

import math
from collections import defaultdict

import numpy as np

from lifelong_depth_ros.arrays import Array

Scores = dict[str, float | None]
NAMES = (
    "rmse", "rel", "delta1", "no_depth", "scale", "within_1_sigma", "within_1.96_sigma",
    "certain_half_rel", "ause",
)  # fmt: skip
MAX_RANKED_PIXELS = 4096


def score_pixels(depth: Array, sigma: Array | None, truth: Array) -> dict[str, float]:
    """One image's scores from flat arrays of its labelled pixels. NaN depth is wrong in delta1."""
    known = np.isfinite(depth)
    scores = {"no_depth": 1 - float(known.mean()), "delta1": 0.0}
    if not known.any():
        return scores
    if not known.all():
        depth, truth = depth[known], truth[known]
        sigma = None if sigma is None else sigma[known]
    ratio, error = depth / truth, np.abs(depth - truth)
    relative = error / truth
    thinned = slice(None, None, max(1, len(depth) // MAX_RANKED_PIXELS) | 1)
    scores |= {
        "delta1": np.count_nonzero((ratio < 1.25) & (ratio > 0.8)) / len(known),
        "rmse": math.sqrt(np.mean(error**2)),
        "rel": float(relative.mean()),
        "scale": float(np.median(ratio[thinned])),
    }
    if sigma is not None:
        scores["within_1_sigma"] = np.count_nonzero(error <= sigma) / len(error)
        scores["within_1.96_sigma"] = np.count_nonzero(error <= 1.96 * sigma) / len(error)
        scores |= _ranking(relative[thinned], sigma[thinned] / depth[thinned])
    return scores


def _ranking(relative_error: Array, relative_sigma: Array) -> dict[str, float]:
    """How well the error bars order the errors: the sparsification curve against the oracle's."""
    kept = np.arange(1, len(relative_error) + 1)
    curve = np.cumsum(relative_error[np.argsort(relative_sigma)]) / kept
    oracle = np.cumsum(np.sort(relative_error)) / kept
    return {
        "certain_half_rel": float(curve[(len(curve) - 1) // 2]),
        "ause": float(np.mean(curve - oracle)),
    }


def score_image(depth: Array, sigma: Array | None, truth: Array) -> dict[str, float]:
    """Scores of maps of one size. Truth is 0 where there is no label; no label, no scores."""
    labelled = truth > 0
    if not labelled.any():
        return {}
    sigma = None if sigma is None else sigma[labelled]
    return score_pixels(depth[labelled], sigma, truth[labelled])


class Average:
    """Running means of per-image scores, in constant memory."""

    def __init__(self) -> None:
        self.frames = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, scores: dict[str, float]) -> None:
        self.frames += bool(scores)
        for name, value in scores.items():
            self._sums[name] += float(value)
            self._counts[name] += 1

    def scores(self) -> Scores:
        """None for a score that no image had, such as RMSE when every pixel was unknown."""
        return {
            name: self._sums[name] / self._counts[name] if self._counts[name] else None
            for name in NAMES
        }


def or_nan(value: float | None) -> float:
    """For messages, which have no None."""
    return math.nan if value is None else value


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def describe(scores: Scores) -> str:
    shown = {name: format_score(value) for name, value in scores.items()}
    return (
        f"RMSE {shown['rmse']} m   REL {shown['rel']}   δ1 {shown['delta1']}   "
        f"no depth {shown['no_depth']}   scale {shown['scale']}\n"
        f"within 1σ {shown['within_1_sigma']}   within 1.96σ {shown['within_1.96_sigma']}   "
        f"REL of the more certain half {shown['certain_half_rel']}   AUSE {shown['ause']}"
    )
