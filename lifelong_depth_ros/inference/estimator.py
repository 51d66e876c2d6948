"""An image and a camera in, metres and their uncertainty out."""

import os
import threading
from dataclasses import dataclass

import numpy as np

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.engines.devices import resolve_device
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.inference.models import Models
from lifelong_depth_ros.model.metres import Buffers, to_metres
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.model.routing import Switch, is_blank
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.limits import check_image_size
from lifelong_depth_ros.sensors.rectify import unseen_pixels
from lifelong_depth_ros.settings import AUTO, ComputeSettings, EstimateSettings, StoreSettings
from lifelong_depth_ros.store.models import Store, unknown_environment

BLANK = "The image is black, blank or blinded."


@dataclass(frozen=True)
class Estimate:
    depth: Array  # (height, width) float32 metres in the rectified image, NaN where unknown
    uncertainty: Array | None  # one standard deviation in metres
    environment: str = ""  # the head that was used; empty if the scene is unknown
    familiarity: float = 0.0  # 1 for a view that was learned, 0 at the edge of the known and beyond
    version: int = 0
    warning: str = ""
    blank: bool = False  # a named head answered, but the image shows nothing

    @classmethod
    def unknown(cls, size: tuple[int, int], why: str) -> "Estimate":
        nothing = np.full(size[::-1], np.nan, np.float32)
        return cls(nothing, nothing.copy(), warning=why)


class Estimator:
    """Serves one camera, from one thread. `refresh` may be called from another."""

    def __init__(
        self,
        store: str | os.PathLike[str] = "",
        environment: str = AUTO,
        *,
        device: str = AUTO,
        weights: str = "",
        precision: str = AUTO,
        routing: str = "nearest",
    ) -> None:
        self.store = Store(StoreSettings(os.fspath(store)).path)
        self._compute = ComputeSettings(resolve_device(device), weights, precision)
        self._by_mean = EstimateSettings(routing=routing).routing == "mean"
        self._switch = Switch()
        self._size: tuple[int, int] | None = None
        self._refreshing = threading.Lock()
        self._revision = self.store.revision()
        self._models = Models(self.store, self._compute)
        self.environment = environment

    @property
    def environments(self) -> list[str]:
        return list(self._models.records)

    @property
    def environment(self) -> str:
        return self._environment

    @environment.setter
    def environment(self, name: str) -> None:
        if name != AUTO and name not in self._models.records:
            self.refresh()
            if name not in self._models.records:
                raise unknown_environment(name, self.environments)
        self._environment = name

    @property
    def engine_names(self) -> list[str]:
        return sorted({engine.name for engine in self._models.engines()})

    def prepare(self, width: int, height: int) -> None:
        """Builds the engines for a camera now, rather than at its first frame."""
        self._models.prepare((width, height))

    def refresh(self) -> bool:
        """Takes up the store's newest version, if there is one, once its engines are ready."""
        with self._refreshing:
            revision = self.store.revision()
            if revision == self._revision:
                return False
            models = Models(self.store, self._compute, self._models)
            if self._size:
                models.prepare(self._size)
            self._models, self._revision = models, revision
            models.close_unused_engines()
            return True

    def reset(self) -> None:
        """Forgets which environment was in use, before a picture unrelated to the last."""
        self._switch = Switch()

    def estimate(
        self, image: Array, camera: Camera, uncertainty: bool = True, out: Buffers | None = None
    ) -> Estimate:
        """`image` is (height, width, 3) uint8 RGB. Results reuse `out` where it fits them."""
        camera = _checked_camera(image, camera)
        self._size = camera.size
        models, name = self._models, self._environment
        view, blank = models.view(image, camera), is_blank(image)
        if name == AUTO:
            if blank:
                return Estimate.unknown(camera.size, BLANK)
            distances = view.distances(self._switch.current)
            if not distances or min(distances.values()) > 1:
                return Estimate.unknown(camera.size, models.why_unknown())
            if self._by_mean:
                name = view.nearest_mean(distances)
            else:
                name = self._switch.choose(models.preferring_learned(distances))
        elif name not in models.records:
            raise unknown_environment(name, models.records)

        environment, (engine, distance) = models.environments[name], view.encode_for(name)
        grid = rays(camera.resized(*models.input_size(name, camera.size)), models.backbone.cell)
        maps = engine.decode(environment.head, grid, uncertainty)
        depth, sigma = to_metres(
            maps, environment.calibration, distance, camera.size, models.backbone.sharp_edges, out
        )
        if (unseen := unseen_pixels(camera)) is not None:
            for layer in (depth, sigma):
                if layer is not None:
                    layer[unseen] = np.nan
        unfamiliar = f"The scene is unlike {name!r}; its metres may be far off." * (distance > 1)
        version, warning = models.records[name].version, BLANK if blank else unfamiliar
        return Estimate(depth, sigma, name, max(0.0, 1 - distance), version, warning, blank)


def _checked_camera(image: Array, camera: Camera) -> Camera:
    if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,):
        raise DepthError("The image must be a uint8 RGB array of shape (height, width, 3).")
    check_image_size(image.shape[1], image.shape[0])
    return camera.for_image(image.shape[1], image.shape[0])
