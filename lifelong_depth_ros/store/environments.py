"""An environment in memory: its head, the embeddings of its views, and its calibration."""

from dataclasses import dataclass

import numpy as np

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.model.routing import unit_length
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import PRETRAINED, Record


@dataclass(frozen=True, eq=False)
class Environment:
    head: Tensors
    embeddings: Array  # (views, K) of unit length; none for a checkpoint imported without samples
    mean_embedding: Array  # (K,), not normalised, for the paper's choice of head
    calibration: Array

    @classmethod
    def read(cls, store: Store, record: Record) -> "Environment":
        content = store.read(record.head)
        head = tensors.section(content, "head.")
        return cls(head, unit_length(content["keys"]), content["mean_key"], content["calibration"])

    def encode(self) -> bytes:
        own: Tensors = {
            "keys": self.embeddings.astype(np.float16),
            "mean_key": self.mean_embedding.astype(np.float32),
            "calibration": self.calibration.astype(np.float32),
        }
        return tensors.encode(own | tensors.prefixed(self.head, "head."))


def encoder_source(store: Store, record: Record, weights_folder: str) -> EncoderSource:
    trained = "" if record.encoder == PRETRAINED else str(store.verified_file(record.encoder))
    return EncoderSource(record.backbone, weights_folder, trained)
