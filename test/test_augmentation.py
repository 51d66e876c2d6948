import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recordings import CAMERA, view

from lifelong_depth_ros.learning.augmentation import Augmenter
from lifelong_depth_ros.learning.dataset import Profile
from lifelong_depth_ros.learning.trainer import draw
from lifelong_depth_ros.sensors.frames import Frame, Labelled

VIEWS, ROWS, COLUMNS = 4, 3, 8


@given(st.integers(0, 2**32))
def test_spliced_labels_stay_with_their_features_and_lens(seed):
    """View n has features n and, relative to its own focal length, log depth n everywhere."""
    random, number = np.random.default_rng(seed), torch.arange(float(VIEWS))
    rays = torch.zeros(VIEWS, 3, ROWS, COLUMNS)
    rays[:, 2] = torch.tensor(random.normal(size=(VIEWS, 1, 1)))
    batch = {
        "features": number.view(-1, 1, 1).repeat(1, ROWS * COLUMNS, 2),
        "rays": rays,
        "points": torch.tensor(random.uniform(-1, 1, (VIEWS, 1, 50, 2))),
        "log_depth": (number[:, None] + rays[:, 2, 0, :1]).repeat(1, 50),
        "reached": number.view(-1, 1, 1).repeat(1, 4 * ROWS, 4 * COLUMNS),
    }
    found = Augmenter(splice_share=1).of_batch(batch, random)
    by_column = found["features"][:, :COLUMNS, 0]
    assert all(len(row.unique()) == 2 for row in by_column)
    assert torch.equal(found["reached"][:, 0, ::4], by_column)
    seen = by_column.gather(1, ((found["points"][:, 0, :, 0] + 1) / 2 * COLUMNS).long())
    right = torch.isclose(seen + found["rays"][:, 2, 0, :1], found["log_depth"], atol=1e-5)
    assert torch.equal(right, found["counted"] > 0)


def test_only_a_repetitive_recording_is_varied_and_a_level_camera_is_never_rolled():
    random = np.random.default_rng(0)
    unrelated = random.normal(size=(30, 64))
    drive = unrelated[0] + 0.05 * unrelated
    assert (
        Augmenter.needed(unrelated, level=True) == Augmenter.needed(unrelated, False) == Augmenter()
    )
    level, free = Augmenter.needed(drive, level=True), Augmenter.needed(drive, level=False)
    assert level.splice_share and level.dropout and not (level.roll_degrees or level.tilt)
    assert free.roll_degrees and free.tilt and not (free.splice_share or free.dropout)


@pytest.mark.parametrize(
    ("labels", "level", "one_line"),
    [
        (lambda step, depth: depth, True, False),
        (lambda step, depth: np.roll(depth, step // 2, axis=0), False, False),
        (lambda step, depth: depth * (np.arange(240) == 200)[:, None], False, True),
    ],
    ids=["wheeled", "nodding", "scan"],
)
def test_the_mounting_is_told_from_the_labels(labels, level, one_line):
    def sample(step):
        image, depth = view("warehouse", step)
        return Labelled(lambda: Frame(image, CAMERA), lambda _: labels(step, depth), str(step))

    profile = Profile.of([sample(step) for step in range(0, 240, 20)])
    assert (profile.level, profile.one_line) == (level, one_line)


def test_an_epoch_has_every_sample_once():
    drawn = [index for step in range(7) for index in draw(0, 4 * step, 4, 14).values()]
    assert sorted(drawn[:14]) == sorted(drawn[14:]) == list(range(14)) != drawn[:14]
    assert drawn[:14] != drawn[14:]
