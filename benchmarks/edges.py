"""Sharpness of depth edges: python benchmarks/edges.py STORE ENVIRONMENT SOURCE...

A source is a recording with dense depth, or the name of a simulated place.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import show

from lifelong_depth_ros.evaluation.boundaries import boundary_f1, in_between
from lifelong_depth_ros.inference.estimator import Estimator
from lifelong_depth_ros.metrics import score_image
from lifelong_depth_ros.sensors.frames import Sample
from lifelong_depth_ros.sources import simulation
from lifelong_depth_ros.sources.opening import open_source

DRIVE = range(1000, 1200, 5)  # far beyond what the demo learns from


def samples(source: str) -> Iterator[Sample]:
    if source in simulation.PLACES:
        place = simulation.place_named(source)
        for step in DRIVE:
            yield Sample(*simulation.render(place, place.pose(step)), simulation.CAMERA)
    else:
        with open_source(Path(source)) as recording:
            yield from (item.sample() for item in recording.labelled())


def scores(estimator: Estimator, sample: Sample) -> list[float | None]:
    estimator.reset()
    depth, truth = estimator.estimate(sample.image, sample.camera).depth, sample.depth
    return [
        boundary_f1(depth, truth),
        boundary_f1(depth, truth, tolerance=0),
        in_between(depth, truth),
        score_image(depth, None, truth).get("delta1"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("environment")
    parser.add_argument("sources", nargs="+")
    options = parser.parse_args()
    estimator = Estimator(options.store, options.environment)
    show("", "boundary F1 | with no tolerance | in between | delta1")
    for source in options.sources:
        found = np.array([scores(estimator, sample) for sample in samples(source)], float)
        show(Path(source).name, " | ".join(f"{mean:.3f}" for mean in np.nanmean(found, 0)))


if __name__ == "__main__":
    main()
