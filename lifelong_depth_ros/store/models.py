"""The versioned store of models: immutable files, and one manifest that is replaced atomically."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path

from lifelong_depth_ros.arrays import Tensors
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.backbones import DEFAULT_BACKBONE, Backbone, backbone_named
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import locked, write_atomically, write_json
from lifelong_depth_ros.store.records import STARTER, Manifest, Record, check_name

FORMAT = 1
VERSIONS_KEPT = 4
MODEL_REMEDY = "Restore it from a backup, or roll back or forget the environment that uses it."
STARTER_PACK = Path(__file__).parents[1] / "assets" / "indoor.environment"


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
                check_name(name): [Record.parse(record) for record in records]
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

    def backbone(self, wanted: str = "auto", manifest: Manifest | None = None) -> Backbone:
        own = (manifest or self.manifest()).backbone
        if own and wanted not in ("auto", own):
            raise DepthError(
                f"The store {self.path} uses the {own} encoder, not {wanted}. Use another store."
            )
        return backbone_named(own or (DEFAULT_BACKBONE if wanted == "auto" else wanted))

    def environments(self, manifest: Manifest | None = None) -> dict[str, Record]:
        """The active version of each environment, the packaged starter included."""
        manifest = manifest or self.manifest()
        active = {name: records[-1] for name, records in manifest.history.items() if records}
        suits_starter = manifest.backbone in ("", DEFAULT_BACKBONE) and STARTER_PACK.exists()
        if suits_starter and not manifest.starter_forgotten and STARTER not in active:
            active[STARTER] = starter_record()
        return dict(sorted(active.items()))

    def require(self, name: str, manifest: Manifest | None = None) -> Record:
        known = self.environments(manifest)
        if name not in known:
            raise unknown_environment(name, known)
        return known[name]

    def file(self, digest: str) -> Path:
        return self.path / "models" / f"{digest}.safetensors"

    def verified_file(self, digest: str) -> Path:
        path = self.file(digest)
        if not path.exists() and STARTER_PACK.exists() and digest == starter_record().head:
            return STARTER_PACK
        if not path.exists() or tensors.digest(path.read_bytes()) != digest:
            raise DepthError(f"{path} is damaged or missing. {MODEL_REMEDY}")
        return path

    def read(self, digest: str) -> Tensors:
        return tensors.read(self.verified_file(digest), MODEL_REMEDY)[0]

    def commit(
        self,
        backbone: str,
        records: Mapping[str, Record],
        files: Iterable[bytes],
        based_on: Mapping[str, Record] | None = None,
    ) -> int:
        """Activates all of `records` or none. Refuses if they changed since `based_on` was read."""
        with self._editing() as manifest:
            self.backbone(backbone, manifest)
            manifest.backbone = backbone
            current = self.environments(manifest)
            for name in records:
                if based_on is not None and current.get(name) != based_on.get(name):
                    raise DepthError(
                        f"{name!r} changed while it was being learned. Learn it again."
                    )
            for data in files:
                write_atomically(self.file(tensors.digest(data)), data)
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            for name, record in records.items():
                versions = manifest.history.setdefault(check_name(name), [])
                versions.append(replace(record, version=manifest.version, created=now))
                del versions[:-VERSIONS_KEPT]
        return manifest.version

    def rollback(self, name: str) -> Record:
        """Returns the version that is active again."""
        with self._editing() as manifest:
            active = self.require(check_name(name), manifest)
            manifest.history[name] = manifest.history.get(name, [])[:-1]
            earlier = self.environments(manifest).get(name)
            if earlier in (None, active):
                raise DepthError(f"{name!r} has no earlier version. To remove it, use forget.")
        assert earlier is not None
        # What the undone version learned from must not be replayed into the next.
        samples = self.samples_folder(name)
        for path in samples.glob(f"*/{active.version:08d}-*"):
            (samples / "refused").mkdir(exist_ok=True)
            path.replace(samples / "refused" / path.name)
        return earlier

    def forget(self, name: str) -> None:
        """Deletes every version of an environment, and its images."""
        samples = self.samples_folder(name)
        with self._editing() as manifest:
            if not samples.exists():
                self.require(name, manifest)
            manifest.history.pop(name, None)
            manifest.starter_forgotten |= name == STARTER
        if samples.exists():
            shutil.rmtree(samples)

    def samples_folder(self, name: str) -> Path:
        return self.path / "samples" / check_name(name)

    def learning(self) -> AbstractContextManager[None]:
        """One run at a time may build on a store's models."""
        busy = f"Another run is learning in {self.path}. Wait for it, or stop it."
        return locked(self.path / ".learning.lock", busy)

    @contextmanager
    def _editing(self) -> Iterator[Manifest]:
        with locked(self.path / ".manifest.lock"):
            manifest = self.manifest()
            manifest.version += 1
            yield manifest
            manifest.history = {name: kept for name, kept in manifest.history.items() if kept}
            content = {"format": FORMAT, **asdict(manifest)}
            write_json(self._manifest_path, content)
            write_json(self._spare_path, content)
            used = {
                self.file(digest)
                for records in manifest.history.values()
                for record in records
                for digest in (record.head, record.encoder)
            }
            for path in set(self.path.glob("models/*")) - used:
                if re.fullmatch(r"\.?[0-9a-f]{32}\.safetensors.*", path.name):
                    path.unlink()


def starter_record() -> Record:
    description = tensors.read(STARTER_PACK, "Reinstall lifelong_depth_ros.", only=("keys",))[1]
    return replace(Record.parse(description["record"]), origin="starter", version=0)


def unknown_environment(name: str, known: Iterable[str]) -> DepthError:
    return DepthError(f"There is no environment {name!r}. Known: {', '.join(known) or 'none'}.")
