"""Plain torch in full precision: what every engine must agree with before it is used."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.inference.engine import Engine
from lifelong_depth_ros.model.backbones import rays
from lifelong_depth_ros.model.metres import UNCALIBRATED
from lifelong_depth_ros.model.networks import load_encoder, load_head, weights_of
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.store.environments import Environment

# Relative error of features. Sound int8 engines show about 0.1, and broken ones several times that.
TOLERANCES = {"int8": 0.2, "half": 0.08, "full": 0.005}


def synthetic_images(size: tuple[int, int], seed: int, count: int) -> Iterator[Array]:
    """Overlapping shaded shapes of all sizes, which have roughly the statistics of photographs."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        image = np.zeros((336, 448, 3), np.uint8)
        tint = random.uniform(60, 200, 3)
        for radius in np.sort(500 * random.random(150) ** 6 + 3)[::-1]:
            corners = random.random(2) * (448, 336) + random.normal(0, radius, (4, 2))
            colour = tint * random.uniform(0.2, 1.5) + random.normal(0, 20, 3)
            cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), colour.tolist())
        shades = [cv2.resize(random.normal(0, 0.07, (n, n)), (448, 336)) for n in (3, 10, 40, 200)]
        shaded = (image * (1 + np.sum(shades, 0))[..., None]).clip(0, 255).astype(np.uint8)
        yield cv2.resize(shaded, size, interpolation=cv2.INTER_AREA)


class Reference:
    def __init__(self, source: EncoderSource, size: tuple[int, int]) -> None:
        encoder = load_encoder(source)
        with torch.random.fork_rng(devices=[]):
            self.head = load_head(source.backbone_name)
            # The exporter would merge equal tensors, of which a new head has many.
            for value in self.head.state_dict().values():
                if value.is_floating_point():
                    value += 0.001 * torch.rand_like(value)
        self.image = next(synthetic_images(size, seed=1, count=1))
        self.rays = rays(Camera.centred(*size, size[0]), source.backbone.cell)
        with torch.no_grad():
            self.features, self.key = encoder(torch.tensor(self.image[None]))
        encoder.specialise(size)
        self.encoder = encoder

    def disagreement(self, engine: Engine) -> float:
        """The largest relative error of the engine's key, features and head."""
        key = engine.encode(self.image)
        features = torch.as_tensor(engine.features()).float().cpu()
        nothing = np.zeros(0)
        probe = Environment(weights_of(self.head), nothing, nothing, UNCALIBRATED)
        maps = engine.decode(probe, self.rays, with_sigma=True)
        with torch.no_grad():
            expected = torch.cat(self.head(features, torch.tensor(self.rays[None])))
        found = np.array([maps.log_depth, maps.log_sigma, maps.support])
        pairs = (
            (torch.tensor(key), self.key),
            (features, self.features),
            (torch.tensor(found), expected),
        )
        errors = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs])
        return float(errors.nan_to_num(1e9).max())
