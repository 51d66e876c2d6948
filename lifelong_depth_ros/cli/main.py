"""Entry point: one message for every failure, and a clean end on signals."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from lifelong_depth_ros.cli.parser import build_parser
from lifelong_depth_ros.errors import explain


def _terminate(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    log, handler = logging.getLogger("lifelong_depth_ros"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        module = importlib.import_module(f"lifelong_depth_ros.cli.{options.module}")
        return int(getattr(module, f"run_{options.command}")(options) or 0)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("LIFELONG_DEPTH_DEBUG"):
            raise
        print(f"error: {explain(error)}", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        signal.signal(signal.SIGTERM, previous)
