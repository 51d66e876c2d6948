import os
import shutil
import sqlite3
import tracemalloc

import numpy as np
import pytest
import zstandard
from mcap.writer import Writer
from recordings import PERIOD_NS, START_NS, drive, head, view, write_bag
from rosbags.convert import convert
from rosbags.rosbag1 import Reader
from rosbags.typesys import Stores, get_typestore

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.evaluation.evaluate import with_truth
from lifelong_depth_ros.sensors import messages
from lifelong_depth_ros.sources.bags import make
from lifelong_depth_ros.sources.opening import open_source

ITEMS = list(drive("warehouse", range(12)))


def read(path, **options):
    with open_source(path, options) as source:
        return [
            (frame.image.tobytes(), truth.tobytes())
            for frame, truth in map(with_truth, source.labelled())
        ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    found = read(write_bag(tmp_path_factory.mktemp("clean") / "bag", ITEMS))
    assert len(found) == 12
    return found


@pytest.fixture(params=["mcap", "sqlite3"])
def bag(request, tmp_path):
    """The file of a bag that has lost its metadata.yaml, under an awkward name."""
    folder = write_bag(tmp_path / "bag", ITEMS, request.param).rename(tmp_path / "run #1? 50%")
    (folder / "metadata.yaml").unlink()
    return next(folder.iterdir())


def test_a_folder_without_metadata_or_one_read_only_file(bag, clean):
    bag.chmod(0o444)
    bag.parent.chmod(0o555)
    assert read(bag.parent) == read(bag) == clean
    assert list(bag.parent.iterdir()) == [bag]


def test_a_bag_cut_off_by_power_loss_gives_what_is_there(bag, clean, caplog):
    os.truncate(bag, bag.stat().st_size * 6 // 10)
    found = read(bag.parent)
    assert 3 <= len(found) < 12 and found == clean[: len(found)]
    assert "cut off" in caplog.text


def test_file_compression(bag, clean):
    bag.with_name(f"{bag.name}.zstd").write_bytes(zstandard.compress(bag.read_bytes()))
    bag.unlink()
    assert read(bag.parent) == clean


def test_humble_bag_with_message_compression_and_an_unknown_type(tmp_path, clean):
    bag = write_bag(tmp_path / "bag", ITEMS, "sqlite3")
    with sqlite3.connect(bag / "bag.db3") as database:
        database.create_function("packed", 1, zstandard.compress)
        database.executescript(
            """DROP TABLE message_definitions; UPDATE messages SET data = packed(data);
            INSERT INTO topics VALUES (99, '/wheels', 'acme/msg/Wheels', 'cdr', '', '');
            INSERT INTO messages VALUES (NULL, 99, 5, x'00010000ff');"""
        )
    assert read(bag) == clean


def test_split_bags_are_read_in_order(tmp_path, clean):
    (tmp_path / "split").mkdir()
    for number, part in ((9, ITEMS[:17]), (10, ITEMS[17:])):
        shutil.move(
            write_bag(tmp_path / f"p{number}", part) / f"p{number}.mcap", tmp_path / "split"
        )
    (tmp_path / "split" / "p11.mcap").touch()
    assert read(tmp_path / "split") == clean


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_ros1_bag_whole_and_cut_off(tmp_path, clean, caplog, compression):
    source, store = write_bag(tmp_path / "bag", ITEMS), get_typestore(Stores.ROS2_JAZZY)
    bag = tmp_path / "old.bag"
    convert([source], bag, None, None, compression, "file", store, None, (), (), (), ())
    assert read(bag) == clean and not caplog.text

    with Reader(bag) as reader, (tmp_path / "converted.mcap").open("wb") as file:
        writer, channels = Writer(file), {}
        writer.start(profile="ros1")
        for link in reader.connections:
            schema = writer.register_schema(link.msgtype.replace("/msg", ""), "ros1msg", b"")
            channels[link.id] = writer.register_channel(link.topic, "ros1", schema)
        for link, arrival, data in reader.messages():
            writer.add_message(channels[link.id], arrival, bytes(data), arrival)
        writer.finish()
    assert read(tmp_path / "converted.mcap") == clean

    os.truncate(bag, bag.stat().st_size * 6 // 10)
    found = read(bag.rename(tmp_path / "old.bag.active"))
    assert 3 <= len(found) < 12 and found == clean[: len(found)]
    assert "cut off" in caplog.text


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_bag_written_one_topic_after_another(tmp_path, storage):
    items = list(drive("warehouse", range(40)))
    by_topic = write_bag(tmp_path / "by_topic", sorted(items, key=lambda item: item[0]), storage)
    assert read(by_topic) == read(write_bag(tmp_path / "by_time", items, storage))


def test_a_time_range_keeps_what_was_sent_once(tmp_path, clean):
    once = [item for item in ITEMS if item[0] != "/camera_info" or item[1] == START_NS]
    assert read(write_bag(tmp_path / "bag", once), start_s=0.45, end_s=0.85) == clean[5:9]


def test_the_depth_nodes_own_outputs_are_not_ground_truth(tmp_path, clean):
    depth = messages.image(make, head(), view()[1], "32FC1")
    own = [(f"/front/depth/{name}", START_NS, depth) for name in ("image", "uncertainty")]
    assert read(write_bag(tmp_path / "bag", own + ITEMS)) == clean


def test_two_cameras_need_a_choice(tmp_path, clean):
    second = [(f"/rear{topic}", *rest) for topic, *rest in ITEMS[2:4]]
    bag = write_bag(tmp_path / "bag", second + ITEMS)
    with pytest.raises(DepthError, match=r"/image, /rear/image\. Choose one with --image-topic"):
        read(bag)
    assert read(bag, image_topic="/image") == clean


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        ("/tf_static", "No transform from 'lidar'"),
        ("/camera_info", "--calibration"),
        ("/points", "no cloud"),
        ("/image", "no camera image"),
    ],
)
def test_a_missing_topic_is_named(tmp_path, missing, words):
    with pytest.raises(DepthError, match=words):
        read(write_bag(tmp_path / "bag", [item for item in ITEMS if item[0] != missing]))


def test_a_malformed_message_costs_only_its_frame(tmp_path, clean, caplog):
    bag = write_bag(tmp_path / "bag", ITEMS, "sqlite3")
    with sqlite3.connect(bag / "bag.db3") as database:
        database.execute("UPDATE messages SET data = substr(data, 1, 50) WHERE id = 8")
    assert read(bag) == clean[:1] + clean[2:]
    assert "Left out 1 of" in caplog.text


def test_a_file_that_is_no_bag(tmp_path):
    for name in ("a.mcap", "a.db3", "a.bag"):
        (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(5000))
        with pytest.raises(DepthError, match="not a readable bag"):
            read(tmp_path / name)


def test_a_longer_bag_takes_no_more_memory(tmp_path):
    def peak(laps):
        items = (
            (topic, stamp + lap * 12 * PERIOD_NS, m)
            for lap in range(laps)
            for topic, stamp, m in ITEMS
        )
        with open_source(write_bag(tmp_path / str(laps), items)) as source:
            tracemalloc.start()
            assert sum(1 for _ in source.labelled()) == 12 * laps
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    assert peak(20) < 1.3 * peak(2)
