"""The paper's losses, and those of the light head."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def uncertainty_aware(depth: Tensor, s: Tensor | None, truth: Tensor) -> Tensor:
    """mean(exp(-s) ((depth - truth) / median)² + 2s) over labelled pixels; plain without `s`."""
    labelled = truth > 0
    count = labelled.sum().clamp(min=1)
    median = torch.where(labelled, truth, torch.nan).nanmedian().nan_to_num(1.0)
    squared = ((depth - truth) / median).square()
    per_pixel = squared if s is None else torch.exp(-s) * squared + 2 * s
    return (per_pixel * labelled).sum() / count


def consistency(depth: Tensor, s: Tensor | None, old_depth: Tensor, old_s: Tensor | None) -> Tensor:
    """mean(|depth - old| / median + |s - old s|).

    Depth is divided by the teacher's median, as in the authors' code. Their division of s by its
    median is left out: that median can be zero.
    """
    loss = (depth - old_depth).abs().mean() / old_depth.median().abs().clamp(min=0.05)
    return loss if s is None or old_s is None else loss + (s - old_s).abs().mean()


def elastic_penalty(
    parameters: Iterable[Tensor], anchors: Iterable[Tensor], importances: Iterable[Tensor]
) -> Tensor:
    """EWC: half the Fisher-weighted squared distance from the earlier weights."""
    terms = zip(parameters, anchors, importances, strict=True)
    return (
        torch.stack([(fisher * (now - then).square()).sum() for now, then, fisher in terms]).sum()
        / 2
    )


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


def support(logit: Tensor, reached: Tensor, weight: Tensor | None = None) -> Tensor:
    return 0.05 * functional.binary_cross_entropy_with_logits(logit, reached, weight)


def reached(truth: Tensor, shape: Sequence[int]) -> Tensor:
    """(B, *shape): 1 where a label lies in a cell or near it. Beams leave gaps between them."""
    cells = functional.adaptive_max_pool2d((truth > 0).float()[:, None], (shape[0], shape[1]))
    return functional.max_pool2d(cells, 3, 1, 1)[:, 0]
