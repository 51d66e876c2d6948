"""Rebuilds one encoder's starter from a recording: python tools/make_starter.py homes_train"""

import argparse
import tempfile
from pathlib import Path

from lifelong_depth_ros.arrays import evenly
from lifelong_depth_ros.engines.ranges import measure_ranges
from lifelong_depth_ros.jobs.learn import learn
from lifelong_depth_ros.model.backbones import DEFAULT_BACKBONE
from lifelong_depth_ros.model.networks import load_encoder
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.sensors.rectify import resize
from lifelong_depth_ros.settings import ComputeSettings, LearnSettings
from lifelong_depth_ros.sources.staging import stage
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.packs import export_pack
from lifelong_depth_ros.store.records import STARTER

ASSETS = Path(__file__).parents[1] / "lifelong_depth_ros" / "assets"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--ranges", action="store_true", help="also renew the int8 ranges")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    encoder = EncoderSource(options.backbone)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        store.forget(STARTER)
        samples = stage(store, STARTER, [options.source], {})
        if options.ranges:
            images = (resize(item.sample().image, (224, 168)) for item in evenly(samples, 24))
            ranges = measure_ranges(load_encoder(encoder), images)
            (ASSETS / encoder.backbone.activation_ranges).write_bytes(tensors.encode(ranges))
        settings, compute = (
            LearnSettings(budget_s=1e5, steps=options.steps),
            ComputeSettings(backbone=options.backbone),
        )
        print(learn(store, STARTER, samples, settings, compute).message)
        export_pack(store, STARTER, ASSETS / encoder.backbone.starter)


if __name__ == "__main__":
    main()
