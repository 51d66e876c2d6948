"""After training: keys, calibration and scores for every environment that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.learning import acceptance
from lifelong_depth_ros.learning.calibration import fitted, inherited
from lifelong_depth_ros.learning.plan import Known, Plan, Profile
from lifelong_depth_ros.learning.progress import evenly
from lifelong_depth_ros.learning.trials import Bench, Trial, Tried
from lifelong_depth_ros.metrics import Scores
from lifelong_depth_ros.model.metres import UNCALIBRATED
from lifelong_depth_ros.model.routing import MAX_KEYS, most_varied, unit_length
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.store.environments import Environment

# Shares of the way from the starting head to the trained one that are tried.
BLENDS = (1.0, 0.7, 0.4)


@dataclass
class Trained:
    bench: Bench  # of the encoder after training
    encoder: str
    head: Tensors
    other_heads: list[Tensors] = field(default_factory=list)  # in the order of the plan's others
    keys: Array | None = None  # of the plan's training samples, if training came by them


@dataclass
class Candidate:
    environment: Environment
    encoder: str
    pixels: int
    scores: Scores


@dataclass
class Verdict:
    candidates: dict[str, Candidate]
    fault: str = ""
    remark: str = ""


def _with_keys(head: Tensors, keys: Array, earlier: Array | None = None) -> Environment:
    units = unit_length(keys)
    if earlier is not None and len(earlier):
        units = np.concatenate([earlier, units])
    return Environment(head, units[most_varied(units, MAX_KEYS)], keys.mean(0), UNCALIBRATED)


def _try(
    bench: Bench, environment: Environment, samples: Sequence[SampleSource], pixels: int
) -> Tried:
    return Tried(bench, environment, bench.trials([environment], samples, pixels)[0])


def _as_it_was(plan: Plan, known: Known, samples: Sequence[SampleSource]) -> Tried:
    return _try(plan.bench(known.record.encoder), known.environment, samples, known.record.pixels)


def _finish(tried: Tried, calibration: Array, encoder: str, pixels: int) -> Candidate:
    """The held-out views get no keys: they would pass for learned, with too narrow error bars."""
    environment = replace(tried.environment, calibration=calibration)
    return Candidate(environment, encoder, pixels, tried.bench.scores(environment, tried.trials))


def _own_environment(
    plan: Plan, bench: Bench, encoder: str, head: Tensors, keys: Array | None
) -> Environment:
    if keys is None:
        keys = bench.keys(evenly(plan.train, 2 * MAX_KEYS), plan.pixels)
    current = plan.current
    if current and current.record.encoder == encoder and (current.replay or current is plan.start):
        return _with_keys(head, keys, current.environment.keys)
    if current and current.replay:
        keys = np.concatenate([bench.keys(evenly(current.replay, MAX_KEYS), plan.pixels), keys])
    return _with_keys(head, keys)


def _blends(plan: Plan, trained: Trained) -> list[Tensors]:
    if plan.start is None or plan.trains_encoder or not plan.has_light_head:
        return [trained.head]
    start = plan.start.environment.head
    return [{k: v + share * (trained.head[k] - v) for k, v in start.items()} for share in BLENDS]


def _best_blend(plan: Plan, trained: Trained) -> tuple[Tried, list[Trial], str]:
    """On the new held-out samples, with its trials on the earlier ones and its fault there."""
    bench = trained.bench
    own = _own_environment(plan, bench, trained.encoder, trained.head, trained.keys)
    choices = [replace(own, head=head) for head in _blends(plan, trained)]
    earlier = plan.current.held_out if plan.current else []
    new_trials, old_trials = (
        bench.trials(choices, part, plan.pixels) for part in (plan.held_out, earlier)
    )
    tried = [Tried(bench, *pair) for pair in zip(choices, new_trials, strict=True)]
    faults = [""] * len(choices)
    if plan.current and earlier:
        before = _as_it_was(plan, plan.current, earlier).scores
        after = (bench.scores(*pair) for pair in zip(choices, old_trials, strict=True))
        faults = [acceptance.forgetting_fault(plan.name, now, before) for now in after]
    return max(
        zip(tried, old_trials, faults, strict=True),
        key=lambda item: (not item[2], acceptance.merit(item[0].scores)),
    )


def examine(plan: Plan, trained: Trained, enforced: bool) -> Verdict:
    best, old_trials, fault = _best_blend(plan, trained)
    fault, remark = fault or acceptance.useless_fault(best.scores), ""
    encoder, pixels = trained.encoder, plan.pixels
    start = _as_it_was(plan, plan.start, plan.held_out) if plan.start else None
    keeps_start = False

    if rival := plan.current or plan.start:
        before = start if start and rival is plan.start else _as_it_was(plan, rival, plan.held_out)
        now, then = acceptance.delta1(best.scores), acceptance.delta1(before.scores)
        change = f"δ1 {now:.3f} against {then:.3f}"
        remark = f"On new held-out samples, {change} for the {rival.name!r} head before."
        worse = not acceptance.no_worse(best.scores, before.scores)
        keeps_start = worse and enforced and before is start and not fault
        if keeps_start:
            encoder, pixels = rival.record.encoder, rival.record.pixels
            best, old_trials = _kept(plan, trained, rival, before)
            remark = (
                f"Training did not beat the {rival.name!r} head ({change}), so that is kept, "
                "recalibrated."
            )
        elif worse:
            fault = fault or f"It is no better than the {rival.name!r} head in use ({change})."

    every_visit = replace(best, trials=best.trials + old_trials)
    if start and plan.profile.one_line:
        calibration = inherited(best, start)
    else:
        calibration = fitted(every_visit, plan.profile.level)
    verdict = Verdict(
        {plan.name: _finish(every_visit, calibration, encoder, pixels)}, fault, remark
    )
    for other, head in () if keeps_start else zip(plan.others, trained.other_heads, strict=True):
        verdict.candidates[other.name] = candidate = _renew(trained, other, head)
        verdict.fault = verdict.fault or acceptance.forgetting_fault(
            other.name, candidate.scores, _as_it_was(plan, other, other.held_out).scores
        )
    return verdict


def _renew(trained: Trained, other: Known, head: Tensors) -> Candidate:
    """A new encoder outdates an environment's keys and calibration."""
    bench, pixels = trained.bench, other.record.pixels
    environment = _with_keys(head, bench.keys(evenly(other.replay, MAX_KEYS), pixels))
    tried = _try(bench, environment, other.held_out, pixels)
    return _finish(tried, fitted(tried, Profile.of(other.replay).level), trained.encoder, pixels)


def _kept(plan: Plan, trained: Trained, start: Known, tried: Tried) -> tuple[Tried, list[Trial]]:
    """The starting head with this environment's keys, and its trials on earlier visits."""
    encoder = start.record.encoder
    keys = trained.keys if encoder == trained.encoder else None
    environment = _own_environment(plan, tried.bench, encoder, start.environment.head, keys)
    earlier = _as_it_was(plan, start, plan.current.held_out if plan.current else [])
    return replace(tried, environment=environment), earlier.trials
