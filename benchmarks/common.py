"""Timing and reporting, shared by the benchmarks."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

TURN_S = 0.3


def side_by_side(
    candidates: Mapping[str, Callable[[], object]], seconds: float = 3.0
) -> dict[str, float]:
    """Median milliseconds. The candidates take turns, so a busy moment costs them all alike."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(round(seconds / TURN_S)):
        for name, work in candidates.items():
            time.sleep(0.05)  # the last one's threads stop spinning
            work()
            end = time.perf_counter() + TURN_S
            while (start := time.perf_counter()) < end:
                work()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def show(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def command(*arguments: object) -> tuple[float, str]:
    """Seconds that a lifelong-depth command takes from start to exit, and what it prints."""
    line = [sys.executable, "-m", "lifelong_depth_ros.cli", *map(str, arguments)]
    start = time.perf_counter()
    result = subprocess.run(line, capture_output=True, text=True)
    if result.returncode not in (0, 3):
        raise SystemExit(result.stderr)
    return time.perf_counter() - start, result.stdout


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unknown"
