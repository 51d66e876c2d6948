"""An optimiser that takes the light head to its best in about a third of Adam's steps."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, SQUARE_MOMENTUM, WEIGHT_DECAY = 0.9, 0.98, 0.7
MIN_MATRIX_SIDE = 64
# Coefficients of the Newton-Schulz iteration of Muon (Jordan et al., 2024).
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315


def orthogonalised(matrix: Tensor) -> Tensor:
    """About the same singular vectors, with all singular values near one. Rows ≤ columns."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), matrix, beta=LINEAR
        )
    return matrix


class Muon:
    """Orthogonalised momentum for the hidden matrices, and Adam for the rest.

    It is not a torch Optimizer, since making one imports torch's compiler, which takes seconds.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": list(parameters), "lr": rate}]
        self.state: defaultdict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.mul_(1 - group["lr"] * WEIGHT_DECAY)
                parameter.sub_(self._direction(parameter), alpha=group["lr"])

    def _direction(self, parameter: Tensor) -> Tensor:
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        if not state:
            state.update(
                step=torch.zeros(()),
                mean=torch.zeros_like(gradient),
                square=torch.zeros_like(gradient),
            )
        mean: Tensor = state["mean"].lerp_(gradient, 1 - MOMENTUM)
        rows, columns = len(parameter), parameter[0].numel()
        if min(rows, columns) >= MIN_MATRIX_SIDE:
            direction = orthogonalised(gradient.lerp(mean, MOMENTUM).reshape(rows, columns))
            return direction.view(parameter.shape).mul_(
                0.2 * columns**0.5
            )  # the size of Adam's steps
        count = int(state["step"].add_(1))
        square: Tensor = state["square"].lerp_(gradient.square(), 1 - SQUARE_MOMENTUM)
        correction = (1 - SQUARE_MOMENTUM**count) ** 0.5 / (1 - MOMENTUM**count)
        return mean.div(square.sqrt().add_(1e-8)).mul_(correction)
