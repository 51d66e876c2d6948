"""Making up for what a short recording lacks, in the way that suits the camera's mounting."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning.feature_cache import Batch
from lifelong_depth_ros.learning.views import Augmentation
from lifelong_depth_ros.model.head import UPSCALE
from lifelong_depth_ros.model.routing import unit_length

# Embedding distances between neighbouring samples: of one drive, and of unrelated pictures.
REPETITIVE_SPACING, VARIED_SPACING = 0.05, 0.1
MAX_DROPOUT, MAX_ROLL_DEGREES, MAX_TILT = 0.3, 60.0, 0.25
ROLLED_SHARE = 0.65


@dataclass(frozen=True)
class Augmenter:
    """Left alone, a head would recognise each place of a short drive and recall its depth.

    A level camera's rows tell the ground's distance, so features are hidden and scenes spliced
    side by side, which keeps rows true. Other cameras are rolled and tilted.
    """

    splice_share: float = 0.0
    dropout: float = 0.0
    roll_degrees: float = 0.0
    tilt: float = 0.0  # standard deviation of the rays' shift in y/z

    @classmethod
    def needed(cls, embeddings: Array, level: bool) -> "Augmenter":
        units = unit_length(embeddings)
        similarity = units @ units.T
        np.fill_diagonal(similarity, -1)
        spacing = 1 - float(np.median(similarity.max(1)))
        need = float(np.interp(spacing, (REPETITIVE_SPACING, VARIED_SPACING), (1, 0)))
        if level:
            return cls(splice_share=need, dropout=need * MAX_DROPOUT)
        return cls(roll_degrees=need * MAX_ROLL_DEGREES, tilt=need * MAX_TILT)

    def of_view(self, round_: int, random: np.random.Generator) -> tuple[Augmentation, bool]:
        """How to make a sample's view in that round, and whether to flip it."""
        if not round_:
            return Augmentation(), False
        if not self.roll_degrees:
            return Augmentation(zoom=1.4, colour=0.3), round_ % 2 == 1
        # Were every zoomed view flipped or rolled, the head would take that for the lens.
        roll_degrees = self.roll_degrees * (random.random() < ROLLED_SHARE)
        return Augmentation(zoom=1.6, colour=0.3, roll_degrees=roll_degrees), random.random() < 0.5

    def of_batch(self, batch: Batch, random: np.random.Generator) -> Batch:
        """Adds `counted`, the weight of each of the points."""
        rays = batch["rays"]
        views, columns = len(rays), rays.shape[-1]
        rays[:, 1] += torch.from_numpy(random.normal(0, self.tilt, (views, 1, 1))).to(rays)
        if not self.splice_share:
            return batch | {"counted": torch.ones_like(batch["log_depth"])}
        first = random.integers(columns, size=(views, 1))
        width = random.integers(columns // 4, columns // 2 + 1, (views, 1))
        width *= random.random((views, 1)) < self.splice_share
        borrowed = (np.arange(columns) - first) % columns < width
        return spliced(batch, torch.from_numpy(borrowed).to(rays.device))


def spliced(batch: Batch, borrowed: Tensor) -> Batch:
    """Each view takes its (views, columns) `borrowed` columns from the view before it."""
    views, _, rows, columns = batch["rays"].shape

    def mixed(own: Tensor, where: Tensor) -> Tensor:
        return torch.where(where, own.roll(1, 0), own)

    grid = batch["features"].view(views, rows, columns, -1)
    rays = mixed(batch["rays"], borrowed[:, None, None])
    # The head scales all of a view's depth by the focal length of its first column.
    per_focal = batch["log_depth"] - batch["rays"][:, 2, 0, :1]
    column = ((batch["points"][:, 0, :, 0] + 1) / 2 * columns).long().clamp(0, columns - 1)
    counted = [~borrowed.gather(1, column), borrowed.gather(1, column.roll(1, 0))]
    cells = borrowed.repeat_interleave(UPSCALE, 1)[:, None]
    if "teacher" in batch:
        batch = batch | {"teacher": mixed(batch["teacher"], cells[:, None])}
    return batch | {
        "features": mixed(grid, borrowed[:, None, :, None]).flatten(1, 2),
        "rays": rays,
        "points": torch.cat([batch["points"], batch["points"].roll(1, 0)], 2),
        "log_depth": torch.cat([per_focal, per_focal.roll(1, 0)], 1) + rays[:, 2, 0, :1],
        "counted": torch.cat(counted, 1).float(),
        "reached": mixed(batch["reached"], cells),
    }
