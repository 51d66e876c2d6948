"""Fitting error bars to the errors that a head makes on held-out samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lifelong_depth_ros.learning.trials import Bench, Trial
from lifelong_depth_ros.model.metres import cues, relative_sigma
from lifelong_depth_ros.store.environments import Environment

# What the cues' weights are pulled towards, and the least they may be: a few stretches of one
# drive cannot disprove that errors grow where labels are rare and in unfamiliar scenes.
PRIOR = np.array([0, 0.6, 0.1, 0.1, 0.8, 0.5])
FLOOR = np.array([-np.inf, 0, 0, -np.inf, 0.5, 0.4])
PULL = np.array([0, 1, 1, 1, 1, 1]) * 0.02
# A little above a normal distribution's 68% and 95%, since held-out frames share their day and
# light with the training frames.
COVERAGE_AT_SIGMAS = {1.0: 0.72, 1.96: 0.93}


def typical_log_sigma(bench: Bench, environment: Environment, trials: Sequence[Trial]) -> float:
    """Over whole images, labelled or not."""
    signs = (cues(trial.maps, bench.distance(environment, trial.key)) for trial in trials)
    return float(
        np.mean([np.log(relative_sigma(s, environment.calibration)).mean() for s in signs])
    )


def calibrate(bench: Bench, environment: Environment, trials: Sequence[Trial]) -> Environment:
    layers, errors = [], []
    for trial in trials:
        depth = bench.answers(environment, trial)[0]
        known = np.isfinite(depth)
        signs = cues(trial.maps, bench.distance(environment, trial.key))
        layers.append(trial.at_labels(signs).T[known])
        errors.append(np.abs(trial.truth / depth - 1)[known])
    signs, error = np.concatenate(layers).astype(float), np.concatenate(errors).clip(1e-4, 2)
    if not len(error):
        return environment

    weights = PRIOR.copy()
    # Fisher scoring of a Laplace likelihood whose log scale is linear in the cues.
    information = signs.T @ signs / len(error) + np.diag(PULL)
    for _ in range(12):
        weights[0] += np.log(np.mean(error * np.exp(-signs @ weights)))
        surprise = error * np.exp(-signs @ weights) - 1
        gradient = signs.T @ surprise / len(error) - PULL * (weights - PRIOR)
        weights = np.maximum(weights + 0.7 * np.linalg.solve(information, gradient), FLOOR)
    in_sigmas = error * np.exp(-signs @ weights)
    widths = [
        np.quantile(in_sigmas, share) / sigmas for sigmas, share in COVERAGE_AT_SIGMAS.items()
    ]
    weights[0] += np.log(max(widths))
    return replace(environment, calibration=weights.astype(np.float32))
