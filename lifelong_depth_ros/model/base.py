"""What the trainer and the engines need from any encoder and head."""

import torch
from torch import Tensor, nn


class Encoder(nn.Module):
    """(B, H, W, 3) RGB in 0..255 to features for the heads, and a (B, K) embedding of the scene."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, imagenet in (
            ("mean", (0.485, 0.456, 0.406)),
            ("deviation", (0.229, 0.224, 0.225)),
        ):
            self.register_buffer(name, torch.tensor(imagenet).view(3, 1, 1) * 255, persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) / self.deviation

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def specialise(self, size: tuple[int, int]) -> None:
        """Precomputes what is constant for inference at one input size."""


class Head(nn.Module):
    """Features and (B, 6, h, w) rays to three (B, h, w) maps.

    They are log depth in metres, the log of its relative error, and the logit that labels reach
    such a place. With `with_sigma=False`, a head may skip the work for the second.
    """

    median_m: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("median_m", torch.ones(1))

    def start_at(self, median_m: float, log_focal: float, top_ray: float) -> None:
        """Tells a new head its environment's median depth, lens, and highest labelled y/z."""
        self.median_m.fill_(median_m)

    def depth_and_s(self, features: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
        """The paper's two outputs: metres, and s, where sigma = median * sqrt(2 exp(s))."""
        raise NotImplementedError
