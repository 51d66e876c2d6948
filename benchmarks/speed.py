"""Every speed figure in one run: python benchmarks/speed.py DATA

DATA holds the bags that docs/benchmarks.md describes. The nodes' part needs ROS.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from common import processor, show

from lifelong_depth_ros.engines.devices import resolve_device

PARTS = ("frames", "learning", "nodes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    device = resolve_device(options.device)
    show("machine", f"{processor()}, {len(os.sched_getaffinity(0))} cores, device {device}")
    for part in options.only:
        with tempfile.TemporaryDirectory() as work:
            importlib.import_module(part).run(options.data.absolute(), Path(work), device)


if __name__ == "__main__":
    main()
