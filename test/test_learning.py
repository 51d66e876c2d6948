"""The default strategy through the command: acceptance, refusals, and faults that are caused."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import COMMAND
from recordings import CAMERA, rgbd_drive, view, write_bag, write_drive

from lifelong_depth_ros.learning import losses
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.samples import SampleFolders, sample_files


@pytest.fixture
def delta1(cli, drives):
    def measure(store, name, place=None):
        cli(
            "evaluate",
            drives / f"{place or name}_test",
            "--environment",
            name,
            "--store",
            store,
            "--json",
            "s.json",
        )
        return json.loads(Path("s.json").read_text())["delta1"]

    return measure


def test_a_second_visit_improves_one_place_leaves_the_other_and_can_be_undone(
    cli, delta1, learned, tmp_path
):
    store, before = Store(learned), delta1(learned, "avenue")
    first, replay = store.environments(), SampleFolders(store, "avenue").replay
    kept = sample_files(replay)
    visit = write_drive(tmp_path / "visit", "avenue", range(300, 380, 2))
    cli("learn", "avenue", visit, "--store", learned, "--replay-samples", 60)
    assert delta1(learned, "avenue") > before
    assert store.require("warehouse") == first["warehouse"]
    assert len(sample_files(replay)) == 60

    assert "back at version 2" in cli("rollback", "avenue", "--store", learned)
    assert store.environments() == first and set(sample_files(replay)) <= set(kept)
    cli("forget", "avenue", "--store", learned)
    assert "avenue" not in cli("list", "--store", learned) and not replay.parent.exists()


def turned(step, depth):
    turn = (
        CAMERA.matrix
        @ cv2.Rodrigues(np.array([0, np.radians(5), 0]))[0]
        @ np.linalg.inv(CAMERA.matrix)
    )
    return cv2.warpPerspective(depth, turn, CAMERA.size, flags=cv2.INTER_NEAREST)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda step, depth: depth * 1000, "millimetres taken for metres"),
        (lambda step, depth: depth * 5, "wrong depth unit"),
        (turned, "wrong extrinsic"),
        (lambda step, depth: view(step=step - 0.8)[1], "early or late"),
    ],
    ids=["millimetres", "scale", "extrinsic", "late"],
)
def test_spoilt_labels_are_refused_with_their_likely_cause(cli, learned, tmp_path, spoil, cause):
    before = Store(learned).manifest()
    bag = write_bag(tmp_path / "bag", rgbd_drive("warehouse", range(200, 260, 2), spoil))
    assert cause in cli("learn", "aisle", bag, "--store", learned, code=3)
    assert Store(learned).manifest() == before


def test_a_model_that_is_worse_is_not_switched_in(cli, learned, drives):
    before = Store(learned).manifest()
    text = cli(
        "learn",
        "warehouse",
        drives / "warehouse_train",
        "--start-from",
        "none",
        "--steps",
        3,
        "--end-s",
        2,
        "--store",
        learned,
        code=3,
    )
    assert "store is unchanged" in text and Store(learned).manifest() == before


def test_a_start_that_cannot_be_beaten_is_kept_under_the_new_name(
    cli, learned, drives, monkeypatch
):
    monkeypatch.setattr("lifelong_depth_ros.learning.head_only.RATE", 0.03)
    assert "so that is kept" in cli(
        "learn", "copy", drives / "warehouse_train", "--steps", 5, "--store", learned
    )
    store = Store(learned)
    copy, start = (store.read(store.require(name).head) for name in ("copy", "warehouse"))
    assert all(np.array_equal(copy[key], start[key]) for key in start if key.startswith("head."))


def test_one_row_of_labels_does_not_wreck_the_rest_of_the_image(cli, delta1, learned, tmp_path):
    one_row = rgbd_drive(
        "warehouse", range(200, 280, 2), lambda _, depth: depth * (np.arange(240) == 130)[:, None]
    )
    cli("learn", "scanned", write_bag(tmp_path / "bag", one_row), "--store", learned)
    assert delta1(learned, "scanned", "warehouse") > delta1(learned, "warehouse") - 0.02


def full_disk(monkeypatch):
    real = os.fsync

    def fsync(descriptor):
        if "/models/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (full_disk, "No space left"),
        (
            lambda patch: patch.setattr(
                losses, "support", lambda logit, *_: logit.sum() * torch.nan
            ),
            "diverged",
        ),
        (
            lambda patch: patch.setattr(losses, "support", lambda *_: torch.empty(1 << 55)),
            "Out of memory",
        ),
    ],
    ids=["disk", "nan", "memory"],
)
def test_a_fault_leaves_the_store_and_the_samples(cli, learned, monkeypatch, cause, words):
    store = Store(learned)
    recorded, before = SampleFolders(store, "new").recorded, store.manifest()
    recorded.mkdir(parents=True)
    for file in sample_files(SampleFolders(store, "avenue").replay)[:20]:
        (recorded / file.path.name).write_bytes(file.path.read_bytes())
    cause(monkeypatch)
    assert words in cli("learn", "new", "--steps", 2, "--store", learned, code=1)
    assert store.manifest() == before and len(sample_files(recorded)) == 20
    assert not list(learned.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_a_run_cleanly_and_a_second_writer_is_told_to_wait(
    cli, learned, drives, number
):
    arguments = [
        "learn",
        "new",
        str(drives / "avenue_train"),
        "--steps",
        "9999",
        "--store",
        str(learned),
    ]
    before = Store(learned).manifest()
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(learned.glob("samples/new/work/*/complete")):
            time.sleep(0.1)
        assert "Another run is learning" in cli(*arguments, code=1)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=20)[1]
    assert process.returncode == 128 + number and Store(learned).manifest() == before
