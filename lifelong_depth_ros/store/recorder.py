"""Keeping a bounded, varied set of samples from a stream of labelled frames."""

import time
from pathlib import Path

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.routing import is_blank
from lifelong_depth_ros.sensors.frames import Labelled
from lifelong_depth_ros.settings import RecordSettings
from lifelong_depth_ros.store.files import write_atomically
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.samples import (
    SUFFIX,
    encode_sample,
    readable_samples,
    thumbnail,
    used_bytes,
)

MIN_LABELS = 20
MIN_NOVELTY = 2.0  # mean difference between thumbnails, in grey levels
MAX_COMPARED = 4000


class Recorder:
    """Keeps a frame if it differs from all that are kept. When full, the most alike gives way."""

    def __init__(self, store: Store, folder: Path, settings: RecordSettings) -> None:
        self.folder = folder
        self.note = ""  # why the last frame was not kept
        self._settings = settings
        self._free_bytes = (settings.disk_budget_mb << 20) - used_bytes(store)
        self._paths: list[Path] = []
        self._novelty: list[float] = []
        self._thumbnails: list[Array] = []
        self._last_number = 0
        for file in readable_samples(folder):
            small = file.thumbnail()
            self._remember(file.path, small, self._distance(small, among=8))

    def __len__(self) -> int:
        return len(self._paths)

    def offer(self, labelled: Labelled) -> bool:
        frame = labelled.frame()
        small = thumbnail(frame.image)
        novelty = self._distance(small)
        full = len(self) >= self._settings.max_samples or self._free_bytes <= 0
        if full and not self._paths:
            raise DepthError(
                f"Samples fill the disk budget of {self._settings.disk_budget_mb} MB. Forget an "
                "environment, or raise disk_budget_mb."
            )
        if novelty < (max(MIN_NOVELTY, min(self._novelty)) if full else MIN_NOVELTY):
            return self._skip("The view is like one already kept. Move the robot.")
        if is_blank(frame.image):
            return self._skip("The image is blank. Check the lens cap and the exposure.")
        sample = labelled.sample(frame)
        if np.count_nonzero(sample.depth) < MIN_LABELS:
            return self._skip("Almost no range data falls in the image. Check the mounting in tf.")
        data = encode_sample(sample)
        self._make_room(len(data))
        path = self.folder / f"{max(time.time_ns(), self._last_number + 1):020d}{SUFFIX}"
        write_atomically(path, data)
        self._free_bytes -= len(data)
        self._remember(path, small, novelty)
        self.note = ""
        return True

    def _skip(self, note: str) -> bool:
        self.note = note
        return False

    def _distance(self, small: Array, among: int = MAX_COMPARED) -> float:
        others = self._thumbnails[-among:]
        nearest = min((cv2.norm(small, other, cv2.NORM_L1) for other in others), default=np.inf)
        return nearest / small.size

    def _remember(self, path: Path, small: Array, novelty: float) -> None:
        self._paths.append(path)
        self._thumbnails.append(small)
        self._novelty.append(novelty)
        # A robot's clock may be set back; the order of names must not follow it.
        self._last_number = int(path.stem) if path.stem.isdecimal() else self._last_number

    def _make_room(self, size: int) -> None:
        while self._paths and (len(self) >= self._settings.max_samples or size > self._free_bytes):
            index = int(np.argmin(self._novelty))
            path = self._paths.pop(index)
            del self._thumbnails[index], self._novelty[index]
            if path.exists():
                self._free_bytes += path.stat().st_size
                path.unlink()
        if size > self._free_bytes:
            self._free_bytes = 0
            raise DepthError("The disk budget has no room for one sample. Raise disk_budget_mb.")
