"""Rebuilds the gate's probe for one encoder, from recordings and simulated faults.

python tools/make_probe.py homes_train office_train desk_train --backbone dinov2-small
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import corruptions
import cv2
import numpy as np
import torch
from tqdm import trange

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.engines.pool import EnginePool
from lifelong_depth_ros.inference.probe import KINDS, Probe, on_host, pooled, probe_file
from lifelong_depth_ros.model.backbones import DEFAULT_BACKBONE
from lifelong_depth_ros.model.routing import unit_length
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import ComputeSettings
from lifelong_depth_ros.sources import simulation
from lifelong_depth_ros.sources.opening import open_source
from lifelong_depth_ros.store import tensors

SHARES = (0.38, 0.13, 0.1, 0.03, 0.02, 0.07, 0.27)  # of each of KINDS
PATCHES_A_VIEW, WIDE = 20, (480, 144)


def scenes(sources: list[Path]) -> list[tuple[Array, Array]]:
    """Images with their depth. The simulated avenue is the only one that has a sky."""
    found = []
    for path in sources:
        with open_source(path) as source:
            found += [(s.image, s.depth) for s in (item.sample() for item in source.labelled())]
    for place in map(simulation.place_named, simulation.PLACES):
        found += [simulation.render(place, place.pose(step)) for step in range(0, 1900, 19)]
    return found


def example(image: Array, depth: Array, kind: str, random: corruptions.Random) -> tuple[Array, ...]:
    """A view of the scene with that kind of fault, and the opacity of its cover."""
    if random.random() < 0.25:
        image = corruptions.with_open_background(image, depth, random)
    size = WIDE if random.random() < 0.25 else image.shape[1::-1]
    width = image.shape[1] * (random.uniform(0.5, 1) if random.random() < 0.3 else 1)
    crop = np.array([width * size[1] / size[0], width]).astype(int)
    top, left = random.integers(image.shape[:2] - crop + 1)
    image = image[top : top + crop[0], left : left + crop[1]][:, :: random.choice([1, -1])]
    image = cv2.resize(image, size)
    for change in corruptions.HARMLESS:
        if random.random() < {"proper": 0.14, "turned": 0.07, "covered": 0.07}.get(kind, 0):
            image = (
                image if (kind, change) == ("turned", corruptions.rolled) else change(image, random)
            )
    if kind == "covered":
        return corruptions.covered(image, random)
    if kind != "proper":
        image = getattr(corruptions, kind)(image, random)
    return image, np.zeros(image.shape[:2], np.float32)


def logistic_regression(inputs: list[Array], classes: list[int], decay: float) -> Array:
    """A row of weights for each class, with the bias last."""
    values, truth = torch.from_numpy(np.stack(inputs)), torch.tensor(classes)
    mean, spread = values.mean(0), values.std(0) + 1e-6
    values.sub_(mean).div_(spread)
    layer = torch.nn.Linear(len(mean), max(classes) + 1)
    torch.nn.init.zeros_(layer.weight)
    optimiser = torch.optim.LBFGS(layer.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = torch.nn.functional.cross_entropy(layer(values), truth)
        value = value + decay * layer.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    weights = layer.weight.detach() / spread
    return torch.column_stack([weights, layer.bias.detach() - weights @ mean]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--views", type=int, default=5000)
    options = parser.parse_args()
    source, pool = EncoderSource(options.backbone), EnginePool(ComputeSettings())
    backbone, pictures, random = source.backbone, scenes(options.sources), np.random.default_rng(0)
    torch.manual_seed(0)

    kinds = random.choice(len(KINDS), options.views, p=SHARES).tolist()
    frames, embeddings, patches, hidden = [], [], [], []
    for index in trange(options.views):
        kind = KINDS[kinds[index]]
        image, opacity = example(*pictures[random.integers(len(pictures))], kind, random)
        wide = image.shape[1::-1] == WIDE
        pixels = random.choice(backbone.pixels, p=(0, 1, 0) if wide else (0.15, 0.7, 0.15))
        size = backbone.input_size(WIDE if wide else (4, 3), int(pixels))
        engine, grid = pool.get(source, size), [side // backbone.stride for side in size]
        embeddings.append(unit_length(engine.encode(resize(image, size))))
        features = on_host(engine.features())[0]
        frames.append(pooled(features.reshape(*grid[::-1], -1)))
        if kind in ("proper", "covered"):
            opacity = cv2.resize(opacity, grid, interpolation=cv2.INTER_AREA).ravel()
            sure = np.flatnonzero((opacity < 0.1) | (opacity > 0.7))
            chosen = random.choice(sure, PATCHES_A_VIEW)
            patches += list(features[chosen])
            hidden += (opacity[chosen] > 0.5).astype(int).tolist()

    probe = Probe(
        logistic_regression(frames, kinds, 3e-3),
        logistic_regression(embeddings, kinds, 3e-3),
        np.diff(logistic_regression(patches, hidden, 1e-3), axis=0),
    )
    probe_file(backbone.name).write_bytes(tensors.encode(asdict(probe)))


if __name__ == "__main__":
    main()
