"""A store and an environment file that release 0.2.0 learned from the simulated warehouse.

Every later release must open them, and give the depth that they gave. Never renew these files.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lifelong_depth_ros.inference.estimator import Estimator
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.sample_store import SampleStore

FILES = Path(__file__).parent / "format_1"
EXPECTED = np.load(FILES / "expected.npz")


@pytest.fixture
def old(tmp_path):
    return Store(Path(shutil.copytree(FILES / "store", tmp_path / "old")))


def check_depth(store, mounting=None):
    camera = Camera(160, 120, *EXPECTED["intrinsics"].tolist(), mounting=mounting)
    found = Estimator(store, precision="full").estimate(EXPECTED["image"], camera)
    assert found.environment == "warehouse"
    for name in ("depth", "uncertainty"):
        same = np.isclose(getattr(found, name), EXPECTED[name], rtol=0.005, equal_nan=True)
        assert same.mean() > 0.995


def test_a_store_gives_the_depth_that_it_gave_with_or_without_tf(old):
    check_depth(old.path)
    check_depth(old.path, Mounting(0.9))
    replay, held_out = SampleStore(old).kept("warehouse")
    assert (len(replay), len(held_out)) == (20, 6)
    assert all(file.sample().depth.any() for file in replay + held_out)


def test_an_environment_file_imports_and_exports(cli):
    cli("import", FILES / "warehouse.environment", "--store", "first")
    cli("export", "warehouse", "again.environment", "--store", "first")
    cli("import", "again.environment", "--store", "second")
    check_depth("second")


def test_it_is_learned_again_and_rolled_back(cli, old, drives):
    before = old.require("warehouse"), SampleStore(old).kept("warehouse")
    cli("learn", "warehouse", drives / "warehouse_train", "--steps", 30, "--store", old.path)
    assert old.require("warehouse").version == 2
    cli("rollback", "warehouse", "--store", old.path)
    assert (old.require("warehouse"), SampleStore(old).kept("warehouse")) == before
    check_depth(old.path)
