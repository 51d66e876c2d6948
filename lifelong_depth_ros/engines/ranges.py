"""The ranges of an encoder's activations, which 8-bit engines are built from."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.engines.reference import synthetic_images
from lifelong_depth_ros.model.base import Encoder

RANGES_PREFIX = "ranges."


def measure_ranges(encoder: Encoder, images: Iterable[Array]) -> Tensors:
    """For each linear layer, the (2, channels) lowest and highest values of its input."""
    ranges: Tensors = {}

    def watch(name: str, layer: nn.Module) -> Any:
        def note(_: nn.Module, inputs: tuple[Tensor]) -> None:
            values = inputs[0].flatten(0, -2).float().cpu().numpy()
            values = np.concatenate([values, ranges.get(RANGES_PREFIX + name, values[:1])])
            ranges[RANGES_PREFIX + name] = np.stack([values.min(0), values.max(0)]).astype("f2")

        return layer.register_forward_pre_hook(note)

    hooks = [watch(*item) for item in encoder.named_modules() if isinstance(item[1], nn.Linear)]
    with torch.no_grad():
        # Synthetic pictures widen the ranges towards scenes that the real ones lack.
        for image in [*images, *synthetic_images((224, 168), seed=0, count=4)] if hooks else ():
            encoder(torch.tensor(image[None], device=encoder.mean.device))
    for hook in hooks:
        hook.remove()
    return ranges
