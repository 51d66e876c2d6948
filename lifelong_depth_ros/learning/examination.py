"""After training: keys, calibration and scores for every environment that changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.learning import acceptance
from lifelong_depth_ros.learning.calibration import calibrate, typical_log_sigma
from lifelong_depth_ros.learning.plan import Known, Plan
from lifelong_depth_ros.learning.progress import evenly
from lifelong_depth_ros.learning.trials import Bench, Trial
from lifelong_depth_ros.metrics import Scores
from lifelong_depth_ros.model.metres import UNCALIBRATED
from lifelong_depth_ros.model.routing import MAX_KEYS, most_varied, unit_length
from lifelong_depth_ros.sensors.frames import SampleSource
from lifelong_depth_ros.store.environments import Environment

# Shares of the way from the starting head to the trained one that are tried.
BLENDS = (1.0, 0.7, 0.4)
MIN_ROWS_TO_CALIBRATE = 0.15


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


def _scores_before(plan: Plan, known: Known, samples: Sequence[SampleSource]) -> Scores:
    bench = plan.bench(known.record.encoder)
    return bench.scores(
        known.environment, bench.trials([known.environment], samples, known.record.pixels)[0]
    )


def _finish(
    bench: Bench, environment: Environment, trials: list[Trial]
) -> tuple[Environment, Scores]:
    """Calibrates while the held-out views are still strange, and only then adds their keys."""
    environment = calibrate(bench, environment, trials)
    scores = bench.scores(environment, trials)
    keys = _with_keys({}, np.array([trial.key for trial in trials]), environment.keys).keys
    return replace(environment, keys=keys), scores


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


def examine(plan: Plan, trained: Trained, enforced: bool) -> Verdict:
    bench = trained.bench
    own = _own_environment(plan, bench, trained.encoder, trained.head, trained.keys)
    choices = [replace(own, head=head) for head in _blends(plan, trained)]
    earlier = plan.current.held_out if plan.current else []
    new_trials, old_trials = (
        bench.trials(choices, part, plan.pixels) for part in (plan.held_out, earlier)
    )
    scores = [bench.scores(*pair) for pair in zip(choices, new_trials, strict=True)]
    faults = [""] * len(choices)
    if plan.current and earlier:
        before = _scores_before(plan, plan.current, earlier)
        after = (bench.scores(*pair) for pair in zip(choices, old_trials, strict=True))
        faults = [acceptance.forgetting_fault(plan.name, now, before) for now in after]
    best = max(range(len(choices)), key=lambda i: (not faults[i], acceptance.merit(scores[i])))
    fault, remark = faults[best] or acceptance.useless_fault(scores[best]), ""

    rival = plan.current or plan.start
    if rival is not None:
        before = _scores_before(plan, rival, plan.held_out)
        change = f"δ1 {acceptance.delta1(scores[best]):.3f} against {acceptance.delta1(before):.3f}"
        remark = f"On new held-out samples, {change} for the {rival.name!r} head before."
        if not acceptance.no_worse(scores[best], before):
            if enforced and rival is plan.start and not fault:
                return _keep_start(plan, rival, trained, change)
            fault = fault or f"It is no better than the {rival.name!r} head in use ({change})."

    environment, final = _finish(bench, choices[best], new_trials[best] + old_trials[best])
    if plan.start and plan.profile.rows_labelled < MIN_ROWS_TO_CALIBRATE:
        kept = _as_unsure_as(plan, plan.start, bench, choices[best], new_trials[best])
        environment = replace(environment, calibration=kept)
    verdict = Verdict(
        {plan.name: Candidate(environment, trained.encoder, plan.pixels, final)}, fault, remark
    )
    for other, head in zip(plan.others, trained.other_heads, strict=True):
        verdict.candidates[other.name] = candidate = _renew(trained, other, head)
        before = _scores_before(plan, other, other.held_out)
        verdict.fault = verdict.fault or acceptance.forgetting_fault(
            other.name, candidate.scores, before
        )
    return verdict


def _as_unsure_as(
    plan: Plan, start: Known, bench: Bench, environment: Environment, trials: list[Trial]
) -> Array:
    """One line of labels says nothing about the rest of the image, so error bars stay as wide."""
    old_bench = plan.bench(start.record.encoder)
    old_trials = old_bench.trials([start.environment], plan.held_out, start.record.pixels)[0]
    calibration = start.environment.calibration.copy()
    environment = replace(environment, calibration=calibration)
    before = typical_log_sigma(old_bench, start.environment, old_trials)
    calibration[0] += before - typical_log_sigma(bench, environment, trials)
    return calibration


def _renew(trained: Trained, other: Known, head: Tensors) -> Candidate:
    """A new encoder outdates an environment's keys and calibration."""
    bench, pixels = trained.bench, other.record.pixels
    environment = _with_keys(head, bench.keys(evenly(other.replay, MAX_KEYS), pixels))
    environment, scores = _finish(
        bench, environment, bench.trials([environment], other.held_out, pixels)[0]
    )
    return Candidate(environment, trained.encoder, pixels, scores)


def _keep_start(plan: Plan, start: Known, trained: Trained, change: str) -> Verdict:
    encoder, pixels = start.record.encoder, start.record.pixels
    bench, keys = plan.bench(encoder), trained.keys if encoder == trained.encoder else None
    environment = own = _own_environment(plan, bench, encoder, start.environment.head, keys)
    samples = plan.held_out + (plan.current.held_out if plan.current else [])
    environment, scores = _finish(
        bench, environment, bench.trials([environment], samples, pixels)[0]
    )
    if plan.profile.rows_labelled < MIN_ROWS_TO_CALIBRATE:
        trials = bench.trials([environment], plan.held_out, pixels)[0]
        environment = replace(
            environment, calibration=_as_unsure_as(plan, start, bench, own, trials)
        )
    remark = (
        f"Training did not beat the {start.name!r} head ({change}), so that is kept, recalibrated."
    )
    return Verdict({plan.name: Candidate(environment, encoder, pixels, scores)}, "", remark)
