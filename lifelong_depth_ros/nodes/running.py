"""Starting ROS, and spinning a node so that no message or request can kill it."""

import ctypes
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import rclpy
from ament_index_python.packages import get_package_share_directory
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from lifelong_depth_ros.errors import explain

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")


def use_large_messages() -> None:
    """Gives Fast DDS room for images, unless the user has configured it."""
    # The profile's network transport would undo Humble's ROS_LOCALHOST_ONLY.
    own = (*PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS")
    if any(map(os.environ.get, own)) or os.environ.get("ROS_LOCALHOST_ONLY") == "1":
        return
    older = os.environ.get("ROS_DISTRO") in ("humble", "iron", "jazzy")
    share = Path(get_package_share_directory("lifelong_depth_ros"))
    os.environ[PROFILE_VARIABLES[older]] = str(share / "config" / "fastdds.xml")


@contextmanager
def ros(arguments: Sequence[str] | None = None) -> Iterator[None]:
    """Signals stay with Python, so the context is still whole while a node cleans up."""
    use_large_messages()
    # Otherwise glibc returns each image's memory to the kernel, and faults it in again.
    for option, size in ((M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 64 << 20)):
        ctypes.CDLL(None).mallopt(option, size)
    rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    try:
        yield
    finally:
        rclpy.try_shutdown()


class _ToRosLog(logging.Handler):
    def __init__(self, node: Any) -> None:
        super().__init__()
        self._node = node

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties each call site to one severity.
        if record.levelno >= logging.WARNING:
            self._node.get_logger().warning(record.getMessage())
        else:
            self._node.get_logger().info(record.getMessage())


def run_node(create: Callable[[], Any]) -> int:
    cv2.setNumThreads(1)  # its jobs here are too small to share, and the engine needs the cores
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    with ros():
        try:
            node = create()
        except Exception as error:
            print(f"error: {explain(error)}", file=sys.stderr)
            return 1
        log = logging.getLogger("lifelong_depth_ros")
        log.setLevel(logging.INFO)
        log.addHandler(_ToRosLog(node))
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        while not signals:
            try:
                executor.spin_once(timeout_sec=0.2)
            except Exception as error:
                node.complain(explain(error))
        node.stop()
        node.destroy_node()
    return 0
