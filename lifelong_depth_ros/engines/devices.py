"""Which device a machine offers."""

import ctypes
import re
from dataclasses import replace

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.settings import ComputeSettings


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


def with_device(compute: ComputeSettings) -> ComputeSettings:
    return replace(compute, device=resolve_device(compute.device))


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
