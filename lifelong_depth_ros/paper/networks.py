"""How training the whole network differs between the paper's and a transformer."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lifelong_depth_ros.model.base import Head

Groups = list[dict[str, Any]]


class Network:
    crops_outdoors = False  # with the preset

    def parameter_groups(
        self, shared: list[nn.Parameter], head: Head, is_pretrained: bool, median_m: float
    ) -> Groups:
        raise NotImplementedError

    def further_loss(self, head: Head, features: Tensor, rays: Tensor, truth: Tensor) -> Any:
        return 0.0


class OnResnet(Network):
    crops_outdoors = True

    def parameter_groups(
        self, shared: list[nn.Parameter], head: Head, is_pretrained: bool, median_m: float
    ) -> Groups:
        # The last layer gives metres, so its steps must be as large as the scene.
        last = list(head.get_submodule("depth.3").parameters())
        rest = [p for p in head.parameters() if all(p is not q for q in last)]
        return [
            {"params": shared, "lr": 3e-4 if is_pretrained else 1e-4},
            {"params": rest, "lr": 5e-4},
            {"params": last, "lr": 2e-4 * median_m},
        ]


class OnTransformer(Network):
    def parameter_groups(
        self, shared: list[nn.Parameter], head: Head, is_pretrained: bool, median_m: float
    ) -> Groups:
        return [{"params": shared, "lr": 1e-5}, {"params": list(head.parameters()), "lr": 2e-4}]

    def further_loss(self, head: Head, features: Tensor, rays: Tensor, truth: Tensor) -> Any:
        """Keeps the head's sense of where labels reach."""
        logit = head(features, rays)[2]
        cells = functional.adaptive_max_pool2d((truth > 0).float()[:, None], logit.shape[1:])
        reached = functional.max_pool2d(cells, 3, 1, 1)[:, 0]  # beams leave gaps between them
        return functional.binary_cross_entropy_with_logits(logit, reached)
