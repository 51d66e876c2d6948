"""Obstacles, mountings and dusk: python benchmarks/obstacles.py DATA STORE [--only PLACE...]

Whatever STORE does not know yet is learned into it first.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import command, show

from lifelong_depth_ros.inference.estimator import Estimator
from lifelong_depth_ros.learning.views import View, at_dusk, warped
from lifelong_depth_ros.metrics import Average, format_score, score_image
from lifelong_depth_ros.sensors.frames import Frame, Sample
from lifelong_depth_ros.settings import ObstacleSettings
from lifelong_depth_ros.sources.opening import open_source
from lifelong_depth_ros.store.models import Store

TESTS = {
    "homes": ("homes", "floors"),
    "street": ("street", "town"),
    "office": ("office",),
    "desk": ("desk",),
}
SHOWN = (
    "delta1", "missed", "phantom", "rel", "rmse", "scale", "no_depth", "within_1_sigma",
    "within_1.96_sigma",
)  # fmt: skip
BOX_M, BOX_RANGE_M = 0.6, (7, 14)
Change = Callable[[Sample, np.random.Generator], Sample]


def dusk(sample: Sample, random: np.random.Generator) -> Sample:
    return replace(sample, image=at_dusk(sample.image, 0.15, 3, random))


def tilted(degrees: float) -> Change:
    def change(sample: Sample, _: np.random.Generator) -> Sample:
        view = warped(View.of(sample), 1, np.zeros(2), np.radians(degrees), 0, False)
        depth, (columns, rows) = np.zeros_like(sample.depth), np.rint(view.labels[:2]).astype(int)
        depth[rows, columns] = view.labels[2]
        return Sample(view.image * view.seen[..., None], depth, view.camera)

    return change


def without_tf(sample: Sample, _: np.random.Generator) -> Sample:
    return replace(sample, camera=sample.camera.unmounted())


def with_box(sample: Sample, random: np.random.Generator) -> Sample:
    """A chequered, striped or plain box on free road in the lane. Only the box is labelled."""
    camera, (rows, columns) = sample.camera, np.nonzero(sample.depth)
    depth, labels = sample.depth[rows, columns], np.zeros_like(sample.depth)
    right, height, _ = camera.level_points(columns, rows, depth)
    on_road = (abs(height) < 0.15) & (abs(right) < 1.5)
    for foot in random.permutation(np.flatnonzero(on_road & (depth == depth.clip(*BOX_RANGE_M)))):
        side = round(BOX_M * camera.fx / depth[foot])
        left, top = columns[foot] - side // 2, rows[foot] - side
        box = np.s_[top : top + side, left : left + side]
        if not (sample.depth[box] == sample.depth[box].clip(1e-3, 0.9 * depth[foot])).any():
            v, u = np.indices((side, side, 1))[:2]
            pattern = [(u // 4 + v // 4) % 2, v // 3 % 2, 0 * u][random.integers(3)]
            first, second = random.uniform(20, 235, (2, 3))
            colours = first + pattern * (second - first) + random.normal(0, 5, u.shape)
            image = sample.image.copy()
            image[box], labels[box] = colours.clip(0, 255), depth[foot]
            return Sample(image, labels, camera)
    return replace(sample, depth=labels)


def answers(store: Path, name: str, bag: Path, change: Change | None = None) -> Iterator[tuple]:
    """As `evaluate` does, but on changed pictures. Gives each sample with its estimate."""
    estimator, random = Estimator(store, name), np.random.default_rng(0)
    with open_source(bag) as source:
        for number, item in enumerate(source.labelled(), 1):
            sample = change(item.sample(), random) if change else item.sample()
            if sample.depth.any():
                yield sample, estimator.estimate_frame(Frame(sample.image, sample.camera, number))


def report(data: Path, store: Path, name: str, place: str) -> None:
    settings = ObstacleSettings(0.5, 2, 25) if place == "street" else ObstacleSettings(0.2, 2, 4)
    for bag in TESTS[place]:
        changes: dict[str, Change | None] = {"": None, ", at dusk": dusk}
        if bag == "street":
            changes |= {", 5° up": tilted(-5), ", 5° down": tilted(5), ", no tf": without_tf}
        for what, change in changes.items():
            average, near = Average(), []
            for sample, found in answers(store, name, data / f"{bag}_test", change):
                maps = found.depth, found.uncertainty, sample.depth
                average.add(score_image(*maps, sample.camera, settings))
                is_near = (sample.depth > 0) & (sample.depth < 1)
                near.append(found.depth[is_near] / sample.depth[is_near])
            show(bag + what, " | ".join(format_score(average.scores()[key]) for key in SHOWN))
            if (bag, what) == ("homes", ""):
                ratios = np.concatenate(near)
                bias = f"median {np.nanmedian(ratios) - 1:+.0%}, mean {np.nanmean(ratios) - 1:+.0%}"
                show("bias of surfaces nearer than 1 m", bias)
    if place == "street":
        placed = [
            abs(np.median((found.depth / sample.depth.clip(1e-3))[sample.depth > 0]) - 1) < 0.25
            for sample, found in answers(store, name, data / "street_test", with_box)
        ]
        show("pasted boxes placed within 25%", f"{sum(placed)} of {len(placed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--only", nargs="+", choices=TESTS, default=TESTS)
    parser.add_argument("--environment", help="score this head, and learn nothing")
    options = parser.parse_args()
    show("", " | ".join(SHOWN))
    for place in options.only:
        name = options.environment or place
        if name not in Store(options.store).environments():
            start = ("--start-from", "none") * (place == "homes")
            bag = options.data / f"{place}_train"
            seconds, said = command("learn", place, bag, *start, "--store", options.store)
            show(f"{place}, learned in {seconds:.0f} s", said.strip())
        report(options.data, options.store, name, place)


if __name__ == "__main__":
    main()
