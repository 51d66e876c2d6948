"""How a run tells its caller where it is, and how it ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")
# The phase, and the share of it that is done.
Report = Callable[[str, float], None]

# Each phase's usual share of a run.
PHASES = {"checking": 0.05, "encoding": 0.4, "training": 0.5, "calibrating": 0.05}


def ignore(phase: str, done: float) -> None:
    """The report of a caller that does not listen."""


def overall(phase: str, done: float) -> float:
    names = list(PHASES)
    return sum(PHASES[name] for name in names[: names.index(phase)]) + PHASES[phase] * done


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` items, spread over the whole sequence."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


@dataclass(frozen=True)
class Outcome:
    accepted: bool  # whether the model is now active
    message: str
    passed: bool = False  # the verdict, which baselines report without obeying it
    version: int = 0
    scores: dict[str, float | None] = field(default_factory=dict)  # on held-out samples
