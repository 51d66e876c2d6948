"""Which samples stay after a run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.learning.plan import Plan
from lifelong_depth_ros.learning.progress import evenly
from lifelong_depth_ros.model.routing import most_varied, unit_length
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.store.samples import (
    SUFFIX,
    SampleFile,
    SampleFolders,
    keep_sample,
    sample_files,
)

HELD_OUT_KEPT = 100


def keep_for_replay(plan: Plan, keys: Array | None, version: int) -> None:
    folders = SampleFolders(plan.store, plan.name)
    old = sample_files(folders.replay)
    count = _share_of_new(plan.settings.replay_samples, len(plan.train), len(old))
    if plan.settings.preset == "paper":
        random = np.random.default_rng(plan.settings.seed)
        chosen = [
            plan.train[i] for i in sorted(random.choice(len(plan.train), count, replace=False))
        ]
    elif keys is not None:
        chosen = [plan.train[index] for index in most_varied(unit_length(keys), count)]
    else:
        chosen = evenly(plan.train, count)
    _add(folders.replay, chosen, plan.settings.replay_samples, version)
    count = _share_of_new(HELD_OUT_KEPT, len(plan.held_out), len(sample_files(folders.held_out)))
    _add(folders.held_out, evenly(plan.held_out, count), HELD_OUT_KEPT, version)
    for file in _recorded(plan, folders):
        file.path.unlink(missing_ok=True)


def set_aside(plan: Plan) -> Path | None:
    """Moves a refused recording out of the next run's way. Returns where, if there was one."""
    folders = SampleFolders(plan.store, plan.name)
    files = _recorded(plan, folders)
    for file in files:
        folders.refused.mkdir(exist_ok=True)
        file.path.replace(folders.refused / file.path.name)
    return folders.refused if files else None


def _share_of_new(room: int, new: int, old: int) -> int:
    """A visit takes at most a third of the room from the earlier ones."""
    return min(new, max(room - old, room // 3))


def _add(folder: Path, samples: Sequence[SampleSource], room: int, version: int) -> None:
    old = sample_files(folder)
    for index, sample in enumerate(samples):
        keep_sample(sample, folder / f"{version:08d}-{index:06d}{SUFFIX}")
    for file in set(old) - set(evenly(old, room - len(samples))):
        file.path.unlink(missing_ok=True)


def _recorded(plan: Plan, folders: SampleFolders) -> list[SampleFile]:
    used = (sample for sample in plan.train + plan.held_out if isinstance(sample, SampleFile))
    return [file for file in used if file.path.parent == folders.recorded]
