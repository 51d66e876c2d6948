"""An environment in memory: its head, the embeddings of its views, and its calibration."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.model.metres import GUIDED, PLAIN, STEEPENED
from lifelong_depth_ros.model.routing import unit_length
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import PRETRAINED, Record


@dataclass(frozen=True, eq=False)
class Environment:
    head: Tensors
    embeddings: Array  # (views, K) of unit length; none for a checkpoint imported without samples
    mean_embedding: Array  # (K,), not normalised, for the paper's choice of head
    calibration: Array
    mounting: Mounting | None = None  # assumed when tf gives none

    @classmethod
    def read(cls, store: Store, record: Record) -> "Environment":
        content = store.read(record.head)
        return cls(
            _migrated(tensors.section(content, "head.")),
            unit_length(content["keys"]),
            content["mean_key"],
            content["calibration"],
            Mounting(*content["mounting"].tolist()) if "mounting" in content else None,
        )

    @property
    def edges(self) -> str:
        if "smoothing" not in self.head:
            return PLAIN
        return STEEPENED if self.head["smoothing"].max() == 1 else GUIDED

    def mounted(self, camera: Camera) -> Camera:
        return camera if camera.mounting else replace(camera, mounting=self.mounting)

    def encode(self) -> bytes:
        own: Tensors = {
            "keys": self.embeddings.astype(np.float16),
            "mean_key": self.mean_embedding.astype(np.float32),
            "calibration": self.calibration.astype(np.float32),
        }
        if self.mounting:
            own["mounting"] = np.array(astuple(self.mounting))
        return tensors.encode(own | tensors.prefixed(self.head, "head."))


def _migrated(head: Tensors) -> Tensors:
    """A light head of format 1 gets the later parts, set so that they change nothing."""
    if "ray.weight" not in head or "smoothing" in head:
        return head
    maps, width = head["out.weight"].shape
    shapes = {
        "mounting.weight": (width, 3),
        "ground.weight": (maps // 3, width),
        "ground.bias": (maps // 3,),
        "log_height": (1,),
        "mounted": (1,),
        "smoothing": (3, 1, 5, 5),
    }
    added = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    added["smoothing"][..., 2, 2] = 1
    return head | added


def encoder_source(store: Store, record: Record, weights_folder: str) -> EncoderSource:
    trained = "" if record.encoder == PRETRAINED else str(store.verified_file(record.encoder))
    return EncoderSource(record.backbone, weights_folder, trained)
