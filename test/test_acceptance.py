"""The rules by which a candidate is judged, on depth with known errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import CAMERA

from lifelong_depth_ros.learning import acceptance, dataset
from lifelong_depth_ros.learning.validation import Labels, Model, Prediction, Validation
from lifelong_depth_ros.metrics import NAMES, OBSTACLES
from lifelong_depth_ros.model.metres import UNCALIBRATED, Maps
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.store.environments import Environment


def validation(scale=1.0, wrong=0.0, sigma=0.1):
    """One earlier visit, whose depth is off by `scale`, and twice too far on a `wrong` share."""
    count, one = 1000, np.ones((4, 4), np.float32)
    error = np.exp(np.random.default_rng(0).normal(0, 0.05, count))
    error[: round(wrong * count)] *= 2
    labels = Labels(CAMERA, np.zeros(count, int), np.zeros(count, int), np.ones(count), visit=3)
    seen = Prediction(labels, Maps(one, np.log(sigma) * one, one), scale * error, one[0])
    model = Model(Environment({}, one, one[0], UNCALIBRATED), EncoderSource("dinov2-tiny"), 0)
    return Validation(model, [seen], OBSTACLES)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"wrong": 0.06}, "in δ1"), ({"scale": 0.94}, "in scale"), ({"sigma": 0.03}, "in coverage")],
)
def test_forgetting_is_refused_and_named(change, words):
    losses = acceptance.forgetting(validation(**change), validation(), {})
    assert words in acceptance.forgetting_fault("yard", losses)
    assert "version 3" in acceptance.forgetting_fault("yard", losses)


def test_small_losses_add_up_against_the_best_and_gains_pay_them_back():
    losses, refused = {}, []
    for before, now in ((0.03, 0), (0, 0.03), (0.03, 0.06), (0.06, 0.01)):
        losses = acceptance.forgetting(validation(wrong=now), validation(wrong=before), losses)
        refused.append(bool(acceptance.forgetting_fault("yard", losses)))
    assert refused == [False, False, True, False]
    assert "0.010 in δ1" in acceptance.forgetting_remark("yard", losses)


def test_obstacles_come_before_delta1():
    def scores(delta1, missed):
        return dict.fromkeys(NAMES) | {"delta1": delta1, "rel": 0.1, "missed": missed}

    assert acceptance.no_worse(scores(0.79, 0.1), scores(0.8, 0.3))
    assert not acceptance.no_worse(scores(0.95, 0.2), scores(0.8, 0.1))
    assert not acceptance.no_worse(scores(0.79, None), scores(0.8, None))


@given(st.integers(dataset.MIN_SAMPLES, 3000))
def test_held_out_samples_are_stretches_and_one_ends_the_recording(count):
    train, held, ending = dataset.split(range(count))
    assert sorted(train + held + ending) == list(range(count)) and ending[-1] == count - 1
    assert dataset.MIN_HELD <= len(held + ending) < count / 2
    assert np.count_nonzero(np.diff(held + ending) > 1) < len(held + ending) / 3
