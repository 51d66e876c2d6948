"""Learning as a low-priority process. Reads one JSON request, and writes JSON lines."""

import contextlib
import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lifelong_depth_ros.errors import explain
from lifelong_depth_ros.learning.progress import Outcome, overall
from lifelong_depth_ros.settings import ComputeSettings, LearnSettings, StoreSettings
from lifelong_depth_ros.store.models import Store


def _give_way() -> None:
    """Depth comes first, for the processor and, if it runs short, for memory."""
    os.nice(19)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Spinning threads would burn the little time that this process gets.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _die_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os.killpg(0, signal.SIGKILL)


def _say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def _run(request: dict[str, Any]) -> Outcome:
    from lifelong_depth_ros.learning.run import learn
    from lifelong_depth_ros.store.samples import SampleFolders, readable_samples

    store, name = Store(StoreSettings.pick(request).path), request["name"]
    with store.learning():
        return learn(
            store,
            name,
            readable_samples(SampleFolders(store, name).recorded),
            LearnSettings.pick(request),
            ComputeSettings.pick(request),
            lambda phase, done: _say(phase=phase, progress=overall(phase, done)),
        )


if __name__ == "__main__":
    os.setpgid(0, 0)  # so that cancelling also ends an engine build
    _give_way()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        _say(outcome=asdict(_run(json.loads(sys.argv[1]))))
    except Exception as error:
        _say(error=explain(error))
