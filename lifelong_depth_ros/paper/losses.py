"""The paper's losses."""

from collections.abc import Iterable

import torch
from torch import Tensor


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
