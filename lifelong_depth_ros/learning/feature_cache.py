"""The frozen encoder's features of several views of each sample, computed once."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning import losses
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.progress import Report
from lifelong_depth_ros.learning.variety import Variety
from lifelong_depth_ros.learning.views import in_parallel, label_points, make_view
from lifelong_depth_ros.model.head import UPSCALE
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.sensors.frames import SampleSource

POINTS, CHUNK = 1024, 16
GPU_SHARE = 0.6  # of the cap, beyond which the cache stays in host memory


@contextmanager
def _cores_to_the_engine() -> Iterator[None]:
    """After each small copy, torch's other threads would spin on them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class FeatureCache:
    """Columns with a row for each view: features, rays, points, log_depth, reached and upright."""

    @_cores_to_the_engine()
    def __init__(
        self,
        plan: Plan,
        samples: Sequence[SampleSource],
        views: int,
        deadline: float,
        report: Report,
    ) -> None:
        self._plan, self._samples, self._report = plan, samples, report
        self._total = views * len(samples)
        self.columns: dict[str, Tensor] = {}
        self.owners: list[int] = []  # each view's sample
        # Every sample's plain view comes first, so a short budget only costs augmented ones.
        self.variety = Variety()
        self.keys = np.array(list(self._encode(range(len(samples)))))
        self.variety = Variety.needed(self.keys, plan.profile.level)
        for _ in self._encode(range(len(samples), self._total)):
            if time.monotonic() > deadline:
                break

    def _encode(self, numbers: range) -> Iterator[Array]:
        """Adds each view, and yields its key."""
        engine = self._plan.bench(self._plan.encoder).engine(self._plan.size)
        for number, (image, row) in zip(numbers, in_parallel(self._view, numbers), strict=True):
            key = engine.encode(image)
            if row:
                self._append(row | {"features": torch.as_tensor(engine.features())[0].bfloat16()})
                self.owners.append(number % len(self._samples))
            if number % 16 == 0:
                self._report("encoding", number / self._total)
            yield key

    def _view(self, number: int) -> tuple[Array, dict[str, Tensor]]:
        """The image, and its row unless the crop has no labels."""
        plan, (round_, index) = self._plan, divmod(number, len(self._samples))
        random = np.random.default_rng([plan.settings.seed, number])
        augmentation, flip = self.variety.augmentation(round_, random)
        view = make_view(self._samples[index].sample(), plan.size, random, augmentation, flip)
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
            "upright": torch.tensor([[not augmentation.roll_degrees]]),
        }

    def _append(self, row: dict[str, Tensor]) -> None:
        if not self.columns:
            fits = self._total * sum(item.nbytes for item in row.values()) < GPU_SHARE * (
                self._plan.settings.gpu_memory_mb << 20
            )
            device = self._plan.compute.device if fits else "cpu"
            for name, item in row.items():
                self.columns[name] = torch.empty(
                    (self._total, *item.shape), dtype=item.dtype, device=device
                )
        for name, item in row.items():
            self.columns[name][len(self.owners)] = item

    def add_column(self, name: str, compute: Callable[[dict[str, Tensor]], Tensor]) -> None:
        count, device = len(self.owners), self.columns["features"].device
        parts = np.array_split(np.arange(count), -(-count // CHUNK))
        self.columns[name] = torch.cat([compute(self.rows(part)).to(device) for part in parts])

    def rows(self, indices: Array) -> dict[str, Tensor]:
        chosen = torch.as_tensor(indices, device=self.columns["features"].device)
        return {
            name: column.index_select(0, chosen).to(self._plan.compute.device)
            for name, column in self.columns.items()
        }
