"""The frozen encoder's features of several views of each sample, computed once."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning import losses
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.progress import Report
from lifelong_depth_ros.learning.views import Augmentation, in_parallel, label_points, make_view
from lifelong_depth_ros.model.backbones import rays
from lifelong_depth_ros.model.dinov2 import UPSCALE
from lifelong_depth_ros.sensors.frames import SampleSource

POINTS = 1024
AUGMENTATION = Augmentation(zoom=1.4, colour=0.3)
GPU_SHARE = 0.6  # of the cap, beyond which the cache stays in host memory


class FeatureCache:
    """Columns with a row for each view: features, rays, points, log_depth and reached."""

    def __init__(
        self,
        plan: Plan,
        samples: Sequence[SampleSource],
        views: int,
        deadline: float,
        report: Report,
    ) -> None:
        self._plan, self._samples = plan, samples
        self.columns: dict[str, Tensor] = {}
        self.owners: list[int] = []  # each view's sample
        keys: list[Array] = []
        engine, total = plan.bench(plan.encoder).engine(plan.size), views * len(samples)
        # Every sample's plain view comes first, so a short budget only costs augmented ones.
        for number, (image, row) in enumerate(in_parallel(self._view, range(total))):
            if number >= len(samples) and time.monotonic() > deadline:
                break
            key = engine.encode(image)
            keys += [key] * (number < len(samples))
            if row:
                self._append(
                    row | {"features": torch.as_tensor(engine.features())[0].bfloat16()}, total
                )
                self.owners.append(number % len(samples))
            if number % 16 == 0:
                report("encoding", number / total)
        self.keys = np.array(keys)

    def _view(self, number: int) -> tuple[Array, dict[str, Tensor]]:
        """The image, and its row unless the crop has no labels."""
        plan, (round_, index) = self._plan, divmod(number, len(self._samples))
        random = np.random.default_rng([plan.settings.seed, number])
        augmentation = AUGMENTATION if round_ else Augmentation()
        view = make_view(
            self._samples[index].sample(), plan.size, random, augmentation, round_ % 2 == 1
        )
        rows, columns = (
            np.resize(axis, POINTS) for axis in label_points(view.depth, POINTS, random)
        )
        if not view.depth.any():
            return view.image, {}
        grid = rays(view.camera, plan.backbone.cell)
        places = (np.stack([columns, rows], -1) + 0.5) / plan.size * 2 - 1
        shape = [UPSCALE * side for side in grid.shape[1:]]
        return view.image, {
            "rays": torch.tensor(grid),
            "points": torch.tensor(places[None], dtype=torch.float32),
            "log_depth": torch.from_numpy(np.log(view.depth[rows, columns])),
            "reached": losses.reached(torch.from_numpy(view.depth[None]), shape)[0].half(),
        }

    def _append(self, row: dict[str, Tensor], total: int) -> None:
        if not self.columns:
            fits = total * sum(item.nbytes for item in row.values()) < GPU_SHARE * (
                self._plan.settings.gpu_memory_mb << 20
            )
            device = self._plan.compute.device if fits else "cpu"
            for name, item in row.items():
                self.columns[name] = torch.empty(
                    (total, *item.shape), dtype=item.dtype, device=device
                )
        for name, item in row.items():
            self.columns[name][len(self.owners)] = item

    def rows(self, indices: Array) -> dict[str, Tensor]:
        chosen = torch.as_tensor(indices, device=self.columns["features"].device)
        return {
            name: column.index_select(0, chosen).to(self._plan.compute.device)
            for name, column in self.columns.items()
        }
