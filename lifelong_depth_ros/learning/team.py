"""Training across the processes that torchrun starts. Alone, everything here is a no-op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if _joined() else 0


def size() -> int:
    return distributed.get_world_size() if _joined() else 1


def own_device(device: str) -> str:
    in_team = device.startswith("cuda") and "LOCAL_RANK" in os.environ
    return f"cuda:{os.environ['LOCAL_RANK']}" if in_team else device


@contextmanager
def assembled(device: str) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device != "cpu":
        torch.cuda.set_device(device)
    # The others wait while the leader reads a long bag.
    distributed.init_process_group(
        "gloo" if device == "cpu" else "nccl", timeout=timedelta(hours=6)
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def from_leader(value: Value) -> Value:
    box: list[Any] = [value]
    if size() > 1:
        distributed.broadcast_object_list(box)
    result: Value = box[0]
    return result


def average(tensors: list[Tensor]) -> None:
    if size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / size()
        distributed.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))
