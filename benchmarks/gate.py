"""What the gate withholds: python benchmarks/gate.py STORE BAG:HEAD [BAG:HEAD ...]"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from lifelong_depth_ros.arrays import evenly
from lifelong_depth_ros.evaluation.tables import format_table
from lifelong_depth_ros.inference.estimator import Estimator
from lifelong_depth_ros.inference.gate import PARTLY_COVERED
from lifelong_depth_ros.sources.opening import open_source

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import corruptions

CHANGES = ("dusk", "mono", "rolled", "exposed", "turned", "garbled", "blurred", "noisy", "torn")


def measure(estimator: Estimator, bag: Path, count: int) -> dict[str, str]:
    """Every clean frame in order, and `count` frames as lone pictures with each change."""
    random, found = np.random.default_rng(1), defaultdict(list)
    with open_source(bag) as source:
        frames = list(source.frames())
    for frame in frames:
        estimate = estimator.estimate_frame(frame)
        found["clean: withheld"].append(estimate.withheld)
        found["clean: called covered"].append(PARTLY_COVERED in estimate.warning)
    for frame in evenly(frames, count):
        estimator.reset()
        known = np.isfinite(estimator.estimate(frame.image, frame.camera).depth)
        for name in CHANGES:
            estimator.reset()
            estimate = estimator.estimate(
                getattr(corruptions, name)(frame.image, random), frame.camera
            )
            found[f"{name}: withheld"].append(estimate.withheld)
        for kind in corruptions.COVERS:
            estimator.reset()
            image, opacity = corruptions.covered(frame.image, random, kind)
            estimate = estimator.estimate(image, frame.camera)
            unknown = np.isnan(estimate.depth)
            found[f"{kind} cover: NaN under it"].append(
                unknown[opacity >= 0.9 * opacity.max()].mean()
            )
            found["covers: all withheld"].append(estimate.withheld)
            if not estimate.withheld:
                found["covers: depth lost elsewhere"].append(
                    (unknown & known)[opacity < 0.1].mean()
                )
    return {name: f"{np.mean(values):.1%}" for name, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("bags", nargs="+")
    parser.add_argument("--frames", type=int, default=40)
    options = parser.parse_args()
    columns = {
        Path(bag).name: measure(Estimator(options.store, head), Path(bag), options.frames)
        for bag, head in (item.split(":") for item in options.bags)
    }
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    print(format_table(["", *columns], rows))


if __name__ == "__main__":
    main()
