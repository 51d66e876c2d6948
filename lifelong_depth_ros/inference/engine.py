"""What an engine does, and which one a machine gets."""

import ctypes
import re
from typing import Any, Protocol

from lifelong_depth_ros.arrays import Array
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.metres import Maps
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.settings import ComputeSettings
from lifelong_depth_ros.store.environments import Environment


class Engine(Protocol):
    """One encoder at one input size, and any head on it. Not for use by two threads at once."""

    name: str
    disagreement: float  # relative difference from plain torch, measured when it was built

    def encode(self, image: Array) -> Array:
        """Returns the key of an (H, W, 3) uint8 image, and keeps its features for `decode`."""

    def decode(self, environment: Environment, rays: Array, with_sigma: bool) -> Maps: ...

    def features(self) -> Any:
        """The last image's features, as an array or a tensor that the next image overwrites."""


def resolve_device(device: str) -> str:
    """cpu or cuda:N. Without an NVIDIA driver, torch is not imported: that saves seconds."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise DepthError(f"device is {device!r}; choose auto, cpu, cuda or cuda:N.")
    count = 0
    if device != "cpu" and _has_cuda_driver():
        import torch

        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "cpu" or (device == "auto" and not count):
        return "cpu"
    index = int(device.partition(":")[2] or 0)
    if index >= count:
        raise DepthError(
            f"device is {device!r} but torch sees {count} GPUs. Install a CUDA build of torch and "
            "the driver, or set device to auto."
        )
    return f"cuda:{index}"


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def open_engine(source: EncoderSource, size: tuple[int, int], compute: ComputeSettings) -> Engine:
    device = resolve_device(compute.device)
    if device == "cpu":
        from lifelong_depth_ros.inference.cpu_engine import CpuEngine

        return CpuEngine(source, size, compute.precision)
    from lifelong_depth_ros.inference.cuda_engine import open_cuda_engine

    return open_cuda_engine(source, size, device, compute.precision)
