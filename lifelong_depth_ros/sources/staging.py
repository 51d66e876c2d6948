"""Turning sources into the samples of a learning run."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.settings import (
    CameraSettings,
    PairingSettings,
    RecordSettings,
    SourceSettings,
)
from lifelong_depth_ros.sources.opening import open_source
from lifelong_depth_ros.sources.source import skipping_bad
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.recorder import Recorder
from lifelong_depth_ros.store.sample_store import SampleStore


def fingerprint(paths: Sequence[Path], options: Mapping[str, Any]) -> str:
    """Changes when the sources or the way of reading them do."""
    groups = (SourceSettings, CameraSettings, PairingSettings, RecordSettings)
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    states = [
        (str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()
    ]
    return tensors.digest(repr((states, [group.pick(options) for group in groups])).encode())


def stage(
    store: Store, name: str, paths: Sequence[Path], options: Mapping[str, Any]
) -> list[SampleSource]:
    """Bags go through the recorder, once: an interrupted run finds their samples again."""
    samples = SampleStore(store)
    if not paths:
        return [*samples.recorded(name)]
    staged = samples.work(name) / fingerprint(paths, options)
    if not (staged / "complete").exists():
        samples.clear_work(name)
    direct: list[SampleSource] = []
    recorder = None
    try:
        for path in paths:
            with open_source(path, options) as source:
                if source.samples is not None:
                    direct += source.samples
                elif not (staged / "complete").exists():
                    if recorder is None:
                        recorder = Recorder(samples, name, RecordSettings.pick(options), staged)
                    frames = tqdm(
                        source.labelled(), "reading", len(source), disable=None, leave=False
                    )
                    kept = sum(skipping_bad(recorder.offer, frames))
                    if not kept and not len(recorder):
                        raise DepthError(f"{path} gave no samples. {recorder.selection.note}")
                    logging.getLogger(__name__).info(
                        "%s: %d of %d frames are new views.", path, kept, len(source)
                    )
    except BaseException:
        if not (staged / "complete").exists():
            samples.clear_work(name)
        raise
    staged.mkdir(parents=True, exist_ok=True)
    (staged / "complete").touch()
    return [*direct, *samples.readable(staged)]
