"""Where an environment's samples are at each stage. Nothing else moves or deletes a sample.

A kept sample's name begins with the version that added it, and an evicted one waits in
`evicted/VERSION` under the version that displaced it. The manifest alone therefore says where each
belongs, and whatever a killed process left half done is finished by the next one.
"""

import contextlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from lifelong_depth_ros.arrays import Array, evenly
from lifelong_depth_ros.errors import DepthError, explain
from lifelong_depth_ros.model.routing import most_varied, unit_length
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.store.files import sync_folder, write_atomically
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import Record, check_name
from lifelong_depth_ros.store.samples import SUFFIX, SampleFile, encode_sample, sample_files

HELD_OUT_ROOM, MIN_HELD_OUT_OF_VISIT = 100, 8
KEPT = ("replay", "held_out")
DAMAGED = ".damaged"
log = logging.getLogger(__name__)


class SampleStore:
    def __init__(self, store: Store) -> None:
        self.store = store

    def _root(self, name: str) -> Path:
        return self.store.samples_folder(name)

    def recording_folder(self, name: str) -> Path:
        return self._root(name) / "recorded"

    def recorded(self, name: str) -> list[SampleFile]:
        """What the learner node has recorded and no run has used up."""
        return self.readable(self.recording_folder(name))

    def work(self, name: str) -> Path:
        """The folder of an unfinished run's checkpoints, and of the samples it read from bags."""
        return self._root(name) / "work"

    def clear_work(self, name: str) -> None:
        shutil.rmtree(self.work(name), ignore_errors=True)

    def readable(self, folder: Path) -> list[SampleFile]:
        """Sets damaged files aside with a warning, so that one of them cannot block every run."""
        found = []
        for file in sample_files(folder):
            try:
                file.thumbnail()
                found.append(file)
            except DepthError:
                log.warning("%s is damaged and is left out.", file.path)
                _move(file.path, file.path.with_suffix(DAMAGED))
        return found

    def kept(self, name: str) -> tuple[list[SampleFile], list[SampleFile]]:
        """The active version's samples for replay, and its held-out ones, oldest visit first."""
        with self.store.unchanging():
            history = self._settle(name)
            if not (history and history[-1].has_samples):
                return [], []
            replay, held_out = (self.readable(self._root(name) / kind) for kind in KEPT)
        return replay, held_out

    def keep(
        self,
        name: str,
        version: int,
        replay: Sequence[SampleSource],
        held_out: Sequence[SampleSource],
        replay_room: int,
        embeddings: Array | None = None,
    ) -> None:
        """Adds a visit's samples. Visits share the room equally, and none is ever pushed out.

        As `Store.commit`'s `prepare`, it takes effect with the version or not at all. With an
        embedding for each of `replay`, the most varied stay; otherwise the choice is evenly spread.
        """
        self._settle(name)
        root = self._root(name)
        for kind, new, room, least, described in (
            ("replay", replay, replay_room, 1, embeddings),
            ("held_out", held_out, HELD_OUT_ROOM, MIN_HELD_OUT_OF_VISIT, None),
        ):
            old = self.readable(root / kind)
            visits = [list(files) for _, files in itertools.groupby(old, lambda file: file.visit)]
            *shares, count = fair_shares([*map(len, visits), len(new)], room, least)
            chosen = evenly(new, count)
            if described is not None:
                chosen = [new[index] for index in most_varied(unit_length(described), count)]
            for index, sample in enumerate(chosen):
                self.add(sample, root / kind / f"{version:08d}-{index:06d}{SUFFIX}")
            for files, share in zip(visits, shares, strict=True):
                for file in set(files) - set(evenly(files, share)):
                    _move(file.path, root / "evicted" / str(version) / kind / file.path.name)
            if chosen:
                sync_folder(root / kind)

    def add(self, sample: SampleSource | bytes, path: Path) -> None:
        """Links rather than moves, so that a run that dies here leaves its input whole."""
        if isinstance(sample, SampleFile):
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # another disk, or a file system without links
                return os.link(sample.path, path)
            sample = sample.path.read_bytes()
        write_atomically(
            path, sample if isinstance(sample, bytes) else encode_sample(sample.sample())
        )

    def discard(self, name: str, samples: Iterable[SampleSource]) -> None:
        """Deletes those that wait in a recording or a work folder, and never the user's own."""
        for path in _within(samples, self.recording_folder(name), self.work(name)):
            path.unlink(missing_ok=True)

    def set_aside(self, name: str, samples: Iterable[SampleSource]) -> Path | None:
        """Moves a refused recording out of the next run's way. Returns where, if there was one."""
        folder, paths = self._root(name) / "refused", _within(samples, self.recording_folder(name))
        for path in paths:
            _move(path, folder / path.name)
        return folder if paths else None

    def rollback(self, name: str) -> Record:
        """Returns the version that is active again, with exactly the samples that it had."""
        earlier = self.store.rollback(name)
        try:
            with self.store.unchanging():
                self._settle(name)
        except OSError as error:
            log.warning("The next run will put the samples back in place. %s", explain(error))
        return earlier

    def forget(self, name: str) -> None:
        """Deletes every version of an environment. Its images go first, to make room."""
        known, root = check_name(name) in self.store.environments(), self._root(name)
        had_samples = root.exists()
        if had_samples:
            shutil.rmtree(root)
        if known or not had_samples:
            self.store.forget(name)

    def _settle(self, name: str) -> list[Record]:
        """Puts every sample where the manifest says. Returns the environment's versions."""
        history, root = self.store.manifest().history.get(check_name(name), []), self._root(name)
        oldest = history[0].version if history else 0
        standing = {record.version for record in history if record.has_samples}
        for folder in root.glob("evicted/[0-9]*"):
            version = int(folder.name)
            if version in standing and version > oldest:
                continue
            for path in list(folder.glob("*/*")) if version > oldest else ():
                _move(path, root / path.parent.name / path.name)
            shutil.rmtree(folder)
        for kind in KEPT:
            for file in sample_files(root / kind):
                if file.visit > oldest and file.visit not in standing:
                    # What an undone version learned from must not be replayed into the next.
                    _move(file.path, root / "refused" / file.path.name.replace("-", f"-{kind}-"))
        return history

    def _files(self, pattern: str = "**") -> dict[Path, os.stat_result]:
        found = {}
        for path in self.store.path.glob(f"samples/*/{pattern}/*"):
            if path.suffix in (SUFFIX, DAMAGED):
                with contextlib.suppress(FileNotFoundError):  # another process may be tidying up
                    found[path] = path.stat()
        return found

    def used_bytes(self) -> int:
        return sum({status.st_ino: status.st_size for status in self._files().values()}.values())

    def prune_refused(self, needed_bytes: int, wanted_bytes: int) -> int:
        """Deletes the oldest refused samples until `wanted_bytes` are free, and says so.

        Deletes none unless that frees at least `needed_bytes`. Returns the bytes freed.
        """
        files, freed = self._files("refused"), 0
        if sum(status.st_size for status in files.values()) < needed_bytes:
            return 0
        deleted = []
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if freed < wanted_bytes:
                path.unlink(missing_ok=True)
                freed += files[path].st_size
                deleted.append(str(path.parent))
        folders = ", ".join(sorted(set(deleted)))
        log.warning("Deleted %d samples in %s to stay within the budget.", len(deleted), folders)
        return freed


def fair_shares(counts: Sequence[int], room: int, least: int) -> list[int]:
    """Equal shares of `room`, of at least `least`. What one cannot use goes to the others."""
    shares = list(counts)
    for rank, index in enumerate(sorted(range(len(counts)), key=counts.__getitem__)):
        shares[index] = min(counts[index], max(least, room // (len(counts) - rank)))
        room -= shares[index]
    return shares


def _within(samples: Iterable[SampleSource], *folders: Path) -> list[Path]:
    paths = (sample.path for sample in samples if isinstance(sample, SampleFile))
    return [path for path in paths if any(map(path.absolute().is_relative_to, folders))]


def _move(source: Path, target: Path) -> None:
    """Never over another file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    others = (target.with_stem(f"{target.stem}_{number}") for number in itertools.count(2))
    source.rename(next(path for path in itertools.chain([target], others) if not path.exists()))
