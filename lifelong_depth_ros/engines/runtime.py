"""OpenVINO, imported without its model converter, which would send telemetry."""

import sys
from functools import cache
from typing import Any

sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

__all__ = ["FLOATS", "OPTIONS", "core", "ops", "ov"]

# Pinned threads would stall behind whatever else the robot runs on those cores.
OPTIONS = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
FLOATS = "INFERENCE_PRECISION_HINT"


@cache
def core() -> Any:
    return ov.Core()
