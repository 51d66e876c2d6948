"""Linear classifiers on an encoder's features, which tell a proper view from a broken one."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.model.backbones import ASSETS
from lifelong_depth_ros.store import tensors

KINDS = ("proper", "turned", "garbled", "blurred", "noisy", "torn", "covered")


def probe_file(backbone: str) -> Path:
    return ASSETS / f"{backbone}.probe"


def on_host(values: Any) -> Array:
    """An engine's features are an array, or a tensor on a GPU."""
    return values if isinstance(values, np.ndarray) else values.float().cpu().numpy()


def pooled(patches: Any) -> Array:
    """The mean of (rows, columns, channels) features, and how they change from top to bottom."""
    rows = on_host(patches.sum(1)) / (patches.shape[0] * patches.shape[1])
    slope = np.linspace(-1, 1, len(rows), dtype=np.float32)
    return np.concatenate([rows.sum(0), np.einsum("r,rd->d", slope, rows)])


def _logits(weights: Array, inputs: Array) -> Array:
    # einsum stays on this thread, where a BLAS call would wake threads that fight the engine's.
    logits: Array = np.einsum("kd,...d->...k", weights[:, :-1], inputs) + weights[:, -1]
    return logits


def _chances(logits: Array) -> Array:
    odds = np.exp(logits - logits.max())
    chances: Array = odds / odds.sum()
    return chances


@dataclass(frozen=True)
class Probe:
    """Each matrix has a row for each class, with the bias in its last column."""

    frame: Array
    embedding: Array
    patch: Array

    def of_frame(self, patches: Any) -> Array:
        """The chance of each of KINDS."""
        return _chances(_logits(self.frame, pooled(patches)))

    def of_embedding(self, unit_embedding: Array) -> Array:
        """The same, less surely, for a learned view, of which only the embedding is kept."""
        return _chances(_logits(self.embedding, unit_embedding))

    def cover_logits(self, patches: Any) -> Array:
        """(rows, columns), positive where the lens is probably covered."""
        return _logits(self.patch, on_host(patches))[..., 0]


@cache
def load_probe(backbone: str) -> Probe | None:
    """For a backbone's pretrained weights. tools/make_probe.py builds one."""
    path = probe_file(backbone)
    return Probe(**tensors.read(path, "Install the package again.")[0]) if path.exists() else None
