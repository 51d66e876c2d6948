"""The light head's losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lifelong_depth_ros.learning.feature_cache import Batch

CONSISTENCY = 0.1


def head_loss(maps: tuple[Tensor, Tensor, Tensor], batch: Batch) -> Tensor:
    log_depth, log_sigma, logit = maps
    both = torch.stack([log_depth, log_sigma], 1)
    at_labels = functional.grid_sample(
        both, batch["points"], padding_mode="border", align_corners=False
    )
    error = at_labels[:, 0, 0] - batch["log_depth"]
    loss = log_depth_error(error, at_labels[:, 1, 0], batch["counted"])
    has_label = batch["reached"].float()
    # A rolled view lacks labels where the sensor never looked, which says nothing.
    telling = torch.where(batch["upright"], 1.0, has_label)
    if "teacher" in batch:
        old_depth, old_sigma, old_logit = batch["teacher"].float().unbind(1)
        # Where no label reaches, the teacher alone keeps the head from inventing depth.
        trust = CONSISTENCY * old_logit.sigmoid()
        loss = loss + shape_consistency(log_depth, old_depth, trust)
        loss = loss + 0.03 * (trust * (log_sigma - old_sigma).abs()).mean()
        # Rows outside the sensor's view stay as they were; inside it, no return means unknown.
        has_label = torch.where(has_label.amax(2, keepdim=True) > 0, has_label, old_logit.sigmoid())
    return loss + validity(logit, has_label, telling)


def log_depth_error(error: Tensor, log_sigma: Tensor, weight: Tensor) -> Tensor:
    """L1 of (B, points) errors in log depth, with and without each image's scale.

    A Laplace likelihood on top trains sigma alone.
    """
    likelihood = error.detach().abs() * torch.exp(-log_sigma) + log_sigma
    terms = error.abs() + _without_scale(error, weight).abs() + 0.03 * likelihood
    return (weight * terms).sum() / weight.sum().clamp(min=1)


def _without_scale(error: Tensor, weight: Tensor) -> Tensor:
    pixels = tuple(range(1, error.ndim))
    total = (weight * error).sum(pixels, keepdim=True)
    return error - total / (weight.sum(pixels, keepdim=True) + 1e-6)


def shape_consistency(log_depth: Tensor, teacher: Tensor, weight: Tensor) -> Tensor:
    """L1 between (B, h, w) log depths after removing each image's scale, which labels decide."""
    return (weight * _without_scale(log_depth - teacher, weight).abs()).mean()


def validity(logit: Tensor, reached: Tensor, weight: Tensor | None = None) -> Tensor:
    return 0.05 * functional.binary_cross_entropy_with_logits(logit, reached, weight)


def reached(truth: Tensor, shape: Sequence[int]) -> Tensor:
    """(B, *shape): 1 where a label lies in a cell or near it. Beams leave gaps between them."""
    cells = functional.adaptive_max_pool2d((truth > 0).float()[:, None], (shape[0], shape[1]))
    return functional.max_pool2d(cells, 3, 1, 1)[:, 0]
