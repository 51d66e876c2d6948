"""The one training loop: budget, schedule, checkpoints and teams. Strategies supply the losses."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.learning import team
from lifelong_depth_ros.learning.muon import Muon
from lifelong_depth_ros.learning.progress import Report
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import write_atomically

CHECKPOINT_EVERY_S = 60.0


class Strategy:
    network: nn.Module  # all that changes in training
    optimiser: "torch.optim.Optimizer | Muon"
    steps: int
    max_gradient_norm = 0.0

    def batches(self, first_step: int) -> Iterator[Any]:
        """One batch for each step. A step's batch depends on nothing but the seed and the rank."""
        raise NotImplementedError

    def losses(self, batch: Any) -> Iterator[Tensor]:
        """The terms of one step. Each is differentiated at once, which frees its activations."""
        raise NotImplementedError

    def rate(self, step: int, done: float) -> float:
        """The share of the peak learning rate."""
        return min((step + 1) / min(30, self.steps / 10 + 1), 1 - done)


@cache
def has_bf16(device: str) -> bool:
    """In hardware: emulated, it would be slower than fp32."""
    if device == "cpu":
        return (
            torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return torch.cuda.get_device_capability(device)[0] >= 8


def half_precision(device: str) -> AbstractContextManager[Any]:
    return (
        torch.autocast(device.partition(":")[0], torch.bfloat16)
        if has_bf16(device)
        else nullcontext()
    )


def train(strategy: Strategy, deadline: float, checkpoint: Path, report: Report) -> None:
    """Runs to the last step or the monotonic `deadline`, resuming from any `checkpoint`."""
    groups = strategy.optimiser.param_groups
    peaks = [group["lr"] for group in groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    first_step, spent_s = _resume(strategy, parameters, checkpoint)
    started = saved = time.monotonic()
    budget_s = max(deadline - started, 1.0)
    for step, batch in enumerate(strategy.batches(first_step), first_step):
        elapsed_s = spent_s + time.monotonic() - started
        done = team.from_leader(max(step / strategy.steps, elapsed_s / budget_s))
        if done >= 1:
            break
        report("training", done)
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * strategy.rate(step, done)
        strategy.network.zero_grad()
        total = 0.0
        for loss in strategy.losses(batch):
            loss.backward()
            total += loss.item()
        if not math.isfinite(total):
            checkpoint.unlink(missing_ok=True)
            raise DepthError(
                f"Training diverged at step {step}: the loss is {total}. The store is unchanged. "
                "Check the labels with `lifelong-depth doctor`, or lower protection."
            )
        team.average([parameter.grad for parameter in parameters if parameter.grad is not None])
        if strategy.max_gradient_norm:
            nn.utils.clip_grad_norm_(parameters, strategy.max_gradient_norm)
        strategy.optimiser.step()
        if time.monotonic() - saved > CHECKPOINT_EVERY_S and team.rank() == 0:
            _save(strategy, parameters, checkpoint, step + 1, elapsed_s)
            saved = time.monotonic()
    report("training", 1.0)


def _save(
    strategy: Strategy, parameters: list[Tensor], path: Path, step: int, spent_s: float
) -> None:
    content = {f"network.{name}": item for name, item in strategy.network.state_dict().items()}
    for index, parameter in enumerate(parameters):
        state = strategy.optimiser.state[parameter]
        content |= {f"optimiser.{index}.{name}": item for name, item in state.items()}
    arrays = {name: item.detach().cpu().numpy() for name, item in content.items()}
    write_atomically(path, tensors.encode(arrays, step=step, spent_s=spent_s))


def _resume(strategy: Strategy, parameters: list[Tensor], path: Path) -> tuple[int, float]:
    """Only the leader reads the file: the others may be on machines that do not have it."""
    saved = tensors.read(path, "Delete it.") if path.exists() and team.rank() == 0 else None
    saved = team.from_leader(saved)
    if saved is None:
        return 0, 0.0
    content, description = saved
    network = tensors.section(content, "network.")
    strategy.network.load_state_dict({name: torch.tensor(item) for name, item in network.items()})
    for key, item in tensors.section(content, "optimiser.").items():
        index, name = key.split(".")
        value, parameter = torch.tensor(item), parameters[int(index)]
        if value.shape == parameter.shape:  # fused Adam needs the parameter's memory layout
            value = torch.empty_like(parameter).copy_(value)
        strategy.optimiser.state[parameter][name] = value.to(parameter.device)
    return description["step"], description["spent_s"]
