"""Both nodes on a simulated drive, learning again and again: python benchmarks/soak.py [MINUTES]"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

from nodes import after, memory_mb, new_client, stream

from lifelong_depth_ros.nodes import demo
from lifelong_depth_ros.nodes.launching import node_process, stay_on_this_machine
from lifelong_depth_ros.nodes.running import ros
from lifelong_depth_ros.sources.simulation import PLACES
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.sample_store import SampleStore

LEARNER = {"min_samples": 30, "replay_samples": 40, "disk_budget_mb": 20, "steps": 60}
CAMERA_HZ, ROUND_S = 3, 120


def main(minutes: float, folder: Path) -> None:
    store, log, (client, remaps) = Store(folder / "store"), folder / "log", new_client()
    with (
        node_process("depth_node", {"store": str(store.path)}, log, remaps) as depth,
        node_process("learner_node", {"store": str(store.path), **LEARNER}, log, remaps) as learner,
    ):
        demo.connect(client)
        start, steps = time.monotonic(), itertools.cycle(range(0, 2000, 2))
        print("minute  depth MB  learner MB  samples MB  models MB  result")
        for place in itertools.cycle(PLACES):
            job, round_over = client.start_learning(place), after(ROUND_S)
            stream(
                client,
                lambda stamp, place=place: demo.send(client, place, next(steps), stamp),
                CAMERA_HZ,
                lambda job=job, over=round_over: client.result(job) and over(),
            )
            minute = (time.monotonic() - start) / 60
            models = sum(path.stat().st_size for path in store.path.glob("models/*"))
            sizes = (
                memory_mb(depth.pid),
                memory_mb(learner.pid),
                SampleStore(store).used_bytes() / 2**20,
                models / 2**20,
            )
            print(
                *(f"{value:9.1f}" for value in (minute, *sizes)),
                client.result(job).message[:60],
                flush=True,
            )
            if minute >= minutes:
                return


if __name__ == "__main__":
    stay_on_this_machine()
    with tempfile.TemporaryDirectory() as work, ros([]):
        main(float(sys.argv[1]) if sys.argv[1:] else 30, Path(work))
