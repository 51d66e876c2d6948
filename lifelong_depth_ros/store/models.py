"""The versioned store of models: immutable files, and one manifest that is replaced atomically."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

from lifelong_depth_ros.arrays import Tensors
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.backbones import ASSETS, BACKBONES, DEFAULT_BACKBONE, backbone_named
from lifelong_depth_ros.model.weights import default_backbone
from lifelong_depth_ros.settings import AUTO, ComputeSettings
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import locked, sync_folder, write_atomically
from lifelong_depth_ros.store.records import STARTER, Manifest, Record, check_name

FORMAT = 2
VERSIONS_KEPT = 4


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest_path = path / "store.json"
        self._spare_path = path / "store.spare.json"

    def manifest(self) -> Manifest:
        remedy = f"Copy {self._spare_path.name} over it."
        try:
            content = json.loads(self._manifest_path.read_bytes())
            if content.pop("format") > FORMAT:
                raise DepthError(
                    f"{self.path} is from a newer release. Upgrade lifelong_depth_ros."
                )
            manifest = Manifest(**content)
            manifest.history = {
                check_name(name): [Record.parse(record, manifest.backbone) for record in records]
                for name, records in content["history"].items()
            }
        except FileNotFoundError:
            if self._spare_path.exists():
                raise DepthError(f"{self._manifest_path} is missing. {remedy}") from None
            return Manifest()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DepthError(f"{self._manifest_path} is damaged ({error}). {remedy}") from error
        return manifest

    def revision(self) -> tuple[int, int] | None:
        """Cheap to poll: differs whenever the manifest has been replaced."""
        try:
            status = self._manifest_path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def manifest_for(self, compute: ComputeSettings) -> Manifest:
        """With the backbone that a new store would get. `compute.device` is cpu or cuda:N."""
        manifest, wanted = self.manifest(), compute.backbone
        if wanted == AUTO:
            wanted = manifest.backbone or default_backbone(compute.device, compute.weights)
        if manifest.backbone not in ("", backbone_named(wanted).name):
            raise DepthError(
                f"The store {self.path} uses the {manifest.backbone} encoder, not {wanted}. Use "
                "another store."
            )
        return replace(manifest, backbone=wanted)

    def environments(self, manifest: Manifest | None = None) -> dict[str, Record]:
        """The active version of each environment, the packaged starter included."""
        manifest = manifest or self.manifest()
        active = {name: records[-1] for name, records in manifest.history.items() if records}
        starter = _starters().get(manifest.backbone or DEFAULT_BACKBONE)
        if starter and not manifest.starter_forgotten:
            active.setdefault(STARTER, starter)
        return dict(sorted(active.items()))

    def require(self, name: str, manifest: Manifest | None = None) -> Record:
        known, name = self.environments(manifest), unicodedata.normalize("NFC", name)
        if name not in known:
            raise unknown_environment(name, known)
        return known[name]

    def file(self, digest: str) -> Path:
        return self.path / "models" / f"{digest}.safetensors"

    def verified_file(self, digest: str) -> Path:
        path = self.file(digest)
        for name, starter in () if path.exists() else _starters().items():
            if starter.head == digest:
                return ASSETS / BACKBONES[name].starter
        if not path.exists() or tensors.digest(path.read_bytes()) != digest:
            owners = ", ".join(
                repr(name)
                for name, records in self.manifest().history.items()
                if any(digest in (record.head, record.encoder) for record in records)
            )
            raise DepthError(
                f"The model of {owners or 'a removed version'} is damaged or missing ({path}). "
                "Restore that file from a backup, or roll back or forget the environment."
            )
        return path

    def read(self, digest: str) -> Tensors:
        return tensors.read(self.verified_file(digest), "Learn or import it again.")[0]

    def commit(
        self,
        backbone: str,
        records: Mapping[str, Record],
        files: Iterable[bytes],
        based_on: Mapping[str, Record] | None = None,
        prepare: Callable[[int], None] = lambda version: None,
    ) -> int:
        """Activates all of `records` or none. Refuses if they changed since `based_on` was read.

        `prepare` is given the new version just before that becomes active.
        """
        with self._editing() as manifest:
            manifest.backbone = manifest.backbone or backbone
            current = self.environments(manifest)
            for name in records:
                if based_on is not None and current.get(name) != based_on.get(name):
                    raise DepthError(
                        f"{name!r} changed while it was being learned. Learn it again."
                    )
            for data in files:
                write_atomically(self.file(tensors.digest(data)), data)
            prepare(manifest.version)
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            for name, record in records.items():
                versions = manifest.history.setdefault(check_name(name), [])
                versions.append(
                    replace(
                        record,
                        version=manifest.version,
                        created=now,
                        backbone=record.backbone or backbone,
                    )
                )
                del versions[:-VERSIONS_KEPT]
        return manifest.version

    def rollback(self, name: str) -> Record:
        """The manifest's part of `SampleStore.rollback`."""
        name = check_name(name)
        with self._editing() as manifest:
            active = self.require(name, manifest)
            manifest.history[name] = manifest.history.get(name, [])[:-1]
            earlier = self.environments(manifest).get(name)
            if earlier is None or earlier == active:
                raise DepthError(f"{name!r} has no earlier version. To remove it, use forget.")
        return earlier

    def forget(self, name: str) -> None:
        """The manifest's part of `SampleStore.forget`."""
        name = check_name(name)
        with self._editing() as manifest:
            self.require(name, manifest)
            manifest.history.pop(name, None)
            manifest.starter_forgotten |= name == STARTER

    def samples_folder(self, name: str) -> Path:
        """Format 1 kept names as they were typed, so a folder may have another spelling."""
        name, folders = check_name(name), self.path.glob("samples/*")
        same = (path for path in folders if unicodedata.normalize("NFC", path.name) == name)
        return next(same, self.path / "samples" / name)

    def unchanging(self) -> AbstractContextManager[None]:
        """No other process changes the manifest meanwhile."""
        return locked(self.path / ".manifest.lock")

    def learning(self) -> AbstractContextManager[None]:
        """One run at a time may build on a store's models."""
        busy = f"Another run is learning in {self.path}. Wait for it, or stop it."
        return locked(self.path / ".learning.lock", busy)

    @contextmanager
    def _editing(self) -> Iterator[Manifest]:
        with self.unchanging():
            manifest = self.manifest()
            manifest.version += 1
            yield manifest
            manifest.history = {name: kept for name, kept in manifest.history.items() if kept}
            content = {"format": FORMAT, **asdict(manifest)}
            data = json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"
            self._replace_manifest(data)
            used = {
                self.file(digest)
                for records in manifest.history.values()
                for record in records
                for digest in (record.head, record.encoder)
            }
            for path in set(self.path.glob("models/*")) - used:
                if re.fullmatch(r"\.?[0-9a-f]{32}\.safetensors.*", path.name):
                    path.unlink()
            with suppress(OSError):  # the change has been made, whether or not a copy fits
                write_atomically(self._spare_path, data)

    def _replace_manifest(self, data: bytes) -> None:
        try:
            write_atomically(self._manifest_path, data)
        except OSError:
            # Even a full disk takes a manifest that fits into the blocks of the spare one.
            spare = self._spare_path.stat() if self._spare_path.exists() else None
            if spare is None or len(data) > max(spare.st_size, 512 * spare.st_blocks):
                raise
            with self._spare_path.open("r+b") as file:
                file.write(data)
                file.truncate()
                os.fsync(file.fileno())
            self._spare_path.replace(self._manifest_path)
            sync_folder(self.path)


@cache
def _starters() -> dict[str, Record]:
    found = {}
    for name, backbone in BACKBONES.items():
        if (path := ASSETS / backbone.starter).is_file():
            description = tensors.read(path, "Reinstall lifelong_depth_ros.", only=("keys",))[1]
            record = Record.parse(description["record"], name)
            found[name] = replace(record, origin="starter", version=0)
    return found


def unknown_environment(name: str, known: Iterable[str]) -> DepthError:
    return DepthError(f"There is no environment {name!r}. Known: {', '.join(known) or 'none'}.")
