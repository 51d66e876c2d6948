"""One version of a store, loaded for inference, and one frame as its encoders see it."""

from collections.abc import Mapping

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.engines.base import Engine
from lifelong_depth_ros.engines.pool import EnginePool, Size
from lifelong_depth_ros.model.routing import Shortlist, nearest_distance, unit_length
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.rectify import rectify
from lifelong_depth_ros.settings import ComputeSettings
from lifelong_depth_ros.store.environments import Environment, encoder_source
from lifelong_depth_ros.store.models import Store

# A head learned on this robot is preferred to the starter at about the same distance.
STARTER_HANDICAP = 0.15


class Models:
    def __init__(
        self, store: Store, compute: ComputeSettings, older: "Models | None" = None
    ) -> None:
        manifest = store.manifest()
        self.backbone = store.backbone(manifest=manifest)
        self.records = store.environments(manifest)
        loaded = {r.head: older.environments[n] for n, r in older.records.items()} if older else {}
        self.environments: dict[str, Environment] = {
            name: loaded.get(record.head) or Environment.read(store, record)
            for name, record in self.records.items()
        }
        self._pool: EnginePool = older._pool if older else EnginePool(compute)
        self._sources = {
            encoder: encoder_source(store, self.backbone.name, encoder, compute.weights)
            for encoder in {record.encoder for record in self.records.values()}
        }
        self.routable: dict[str, list[str]] = {}  # names by encoder, the newest encoder first
        for name, record in sorted(self.records.items(), key=lambda item: -item[1].version):
            if len(self.environments[name].keys):
                self.routable.setdefault(record.encoder, []).append(name)
        self.shortlists = {
            encoder: Shortlist({name: self.environments[name].keys for name in names})
            for encoder, names in self.routable.items()
        }

    def input_size(self, name: str, size: Size) -> Size:
        return self.backbone.input_size(size, self.records[name].pixels)

    def engine(self, name: str, size: Size) -> Engine:
        source = self._sources[self.records[name].encoder]
        return self._pool.get(source, self.input_size(name, size))

    def engines(self) -> list[Engine]:
        return self._pool.engines()

    def prepare(self, size: Size) -> None:
        for name in self.records:
            self.engine(name, size)

    def close_unused_engines(self) -> None:
        self._pool.keep_only(self._sources.values())

    def view(self, image: Array, camera: Camera) -> "View":
        return View(self, image, camera)

    def preferring_learned(self, distances: Mapping[str, float]) -> dict[str, float]:
        return {
            name: min(distance + STARTER_HANDICAP, max(distance, 1.0))
            if self.records[name].origin == "starter"
            else distance
            for name, distance in distances.items()
        }

    def why_unknown(self) -> str:
        if not self.routable:
            return "No environment has views to recognise. Learn one, or name one in environment."
        known = ", ".join(self.records)
        return f"The scene is unlike every known environment ({known}). Learn it, or name a head."


class View:
    """Runs each engine at most once for a frame."""

    def __init__(self, models: Models, image: Array, camera: Camera) -> None:
        self._models, self._image, self._camera = models, image, camera
        self._keys: dict[int, Array] = {}
        self._routing_keys: dict[str, Array] = {}

    def _key(self, name: str) -> tuple[Engine, Array]:
        engine = self._models.engine(name, self._camera.size)
        if id(engine) not in self._keys:
            size = self._models.input_size(name, self._camera.size)
            self._keys[id(engine)] = engine.encode(rectify(self._image, self._camera, size))
        return engine, self._keys[id(engine)]

    def _distance(self, name: str, unit_key: Array) -> float:
        keys = self._models.environments[name].keys
        return nearest_distance(keys, unit_key) / self._models.backbone.unknown_distance

    def encode_for(self, name: str) -> tuple[Engine, float]:
        """The engine that holds this frame's features for `name`, and the distance from it."""
        engine, key = self._key(name)
        return engine, self._distance(name, unit_length(key))

    def distances(self, current: str | None) -> dict[str, float]:
        """From the likely environments, with 1 as the edge of the known."""
        found: dict[str, float] = {}
        for encoder, names in self._models.routable.items():
            only_starter = all(self._models.records[name].origin == "starter" for name in names)
            if only_starter and min(found.values(), default=np.inf) <= 1:
                continue  # not worth a second encoder's time
            # Keys barely depend on resolution, so the likely winner's pass serves them all.
            key = self._routing_keys[encoder] = self._key(
                current if current in names else names[0]
            )[1]
            unit_key = unit_length(key)
            likely = self._models.shortlists[encoder](unit_key)
            found |= {n: self._distance(n, unit_key) for n in names if n in likely or n == current}
            if min(found.values()) > 1:  # only a full search may call a scene unknown
                found |= {n: self._distance(n, unit_key) for n in names if n not in found}
        return found

    def nearest_mean(self, names: Mapping[str, float]) -> str:
        def squared_distance(name: str) -> float:
            key = self._routing_keys[self._models.records[name].encoder]
            return float(np.sum((key - self._models.environments[name].mean_key) ** 2))

        return min(names, key=squared_distance)
