"""From range data to labels: tf, pairing, motion and occlusion."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import CAMERA, START_NS, head, tf, view

from lifelong_depth_ros.evidence.projection import project, remove_hidden
from lifelong_depth_ros.evidence.ranges import range_labels
from lifelong_depth_ros.sensors import messages
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.sensors.pairing import Pairer
from lifelong_depth_ros.sensors.rig import Rig, Stamped
from lifelong_depth_ros.sensors.transforms import MissingTransformError, TransformTree, pose_matrix
from lifelong_depth_ros.settings import CameraSettings, PairingSettings
from lifelong_depth_ros.sources import simulation
from lifelong_depth_ros.sources.bag_source import DECODERS
from lifelong_depth_ros.sources.bags import make

MS = 10**6
STILL = (0, 0, 0, 0, 0, 0, 1)
poses = st.tuples(*[st.floats(-5, 5)] * 3, *[st.floats(-1, 1)] * 3, st.floats(0.1, 1)).map(
    lambda pose: (*pose[:3], *np.divide(pose[3:], np.linalg.norm(pose[3:])))
)


def yaw(angle, x=0.0):
    return (x, 0, 0, 0, 0, np.sin(angle / 2), np.cos(angle / 2))


def new_rig():
    rig = Rig(DECODERS, CameraSettings(), "/image")
    rig.calibration.update(messages.camera_info(make, head(), CAMERA))
    return rig


def labeller(rig, ranges, image_frame=simulation.CAMERA_FRAME):
    image = Stamped(messages.image(make, head(frame=image_frame), view()[0], "rgb8"), START_NS)
    return range_labels(rig, image, Stamped(ranges, START_NS))


def labels_of(*arguments):
    return labeller(*arguments)(CAMERA)


def share_right(labels, truth):
    assert np.count_nonzero(labels) > 2000
    return np.mean(np.abs(labels[labels > 0] - truth[labels > 0]) < 0.05 * labels[labels > 0])


@given(poses, poses, poses)
def test_lookups_compose_across_branches_and_messages(a, b, c):
    tree = TransformTree()
    for message in (tf("/base", "arm", a), tf("arm", "/camera", b), tf("base", "lidar", c)):
        tree.add(message, static=True)
    expected = np.linalg.inv(pose_matrix(a) @ pose_matrix(b)) @ pose_matrix(c)
    assert np.allclose(tree.lookup("camera", "lidar", 0), expected)
    assert np.allclose(tree.lookup("lidar", "camera", 0) @ expected, np.eye(4))


def test_fast_tf_is_interpolated_bounded_and_survives_a_loop():
    tree = TransformTree()
    tree.add(tf("base", "lidar", yaw(0, x=1)), static=True)
    for step in range(15_000):  # 30 s at 500 Hz
        tree.add(tf("odom", "base", yaw(0, x=step), START_NS + 2 * MS * step), static=False)
    assert tree.lookup("odom", "lidar", START_NS + 29_001 * MS)[0, 3] == pytest.approx(14_501.5)
    with pytest.raises(MissingTransformError, match="one clock"):
        tree.lookup("odom", "lidar", START_NS)
    tree.add(tf("odom", "base", yaw(0, x=7)), static=False)
    assert tree.lookup("odom", "lidar", START_NS)[0, 3] == 8


@pytest.mark.parametrize(
    ("frame", "pose"),
    [
        ("camera_optical", simulation.LIDAR_POSE),
        ("camera", simulation.LIDAR_POSE),
        ("/camera_link", (0, 0, 0.1, 0, 0, 0, 1)),
        ("camera", (0, 0, 0.1, 0, 0, 0, 1)),
    ],
)
def test_a_cloud_gives_true_depth_in_optical_and_body_frames(frame, pose):
    rig, place = new_rig(), simulation.place_named("warehouse")
    rig.tf.add(tf(frame, "lidar", pose), static=True)
    cloud = messages.cloud(make, head(frame="lidar"), simulation.scan(place, place.pose(1000)))
    assert share_right(labels_of(rig, cloud, frame), view()[1]) > 0.96


def test_a_right_camera_in_the_left_ones_frame_gets_its_own_labels():
    rig, place = new_rig(), simulation.place_named("warehouse")
    rig.tf.add(tf("camera_optical", "lidar", simulation.LIDAR_POSE), static=True)
    pose = place.pose(1000)
    right = replace(pose, x=pose.x + 0.3 * np.sin(pose.yaw), y=pose.y - 0.3 * np.cos(pose.yaw))
    labels = labeller(rig, messages.cloud(make, head(frame="lidar"), simulation.scan(place, pose)))
    truth = simulation.render(place, right)[1]
    assert share_right(labels(replace(CAMERA, shift=(-0.3, 0, 0))), truth) > 0.9
    assert share_right(labels(CAMERA), truth) < 0.7


@pytest.mark.parametrize(
    ("ranges", "pose", "words"),
    [
        ("depth", STILL, "depth image has no valid pixels"),
        ("nan", simulation.LIDAR_POSE, "cloud has no valid points"),
        ("cloud", (0, 0, -200, *simulation.LIDAR_POSE[3:]), "none fall in the image"),
        ("cloud", STILL, "Set camera_axes to body"),
    ],
)
def test_a_frame_without_labels_names_the_cause(ranges, pose, words):
    rig, place = new_rig(), simulation.place_named("warehouse")
    rig.tf.add(tf("camera_optical", "lidar", pose), static=True)
    points = simulation.scan(place, place.pose(1000))
    points["x"] *= np.nan if ranges == "nan" else 1
    message = messages.cloud(make, head(frame="lidar"), points)
    if ranges == "depth":
        message = messages.image(make, head(), np.zeros((240, 320), "f4"), "32FC1")
    labels = labeller(rig, message)
    assert not labels(CAMERA).any() and words in labels.why_few(CAMERA)


def test_unstamped_reparented_invalid_and_interrupted_tf():
    tree = TransformTree()

    def x_after(parent, pose, at_ms, asked_ms):
        stamp = 0 if at_ms is None else START_NS + at_ms * MS
        tree.add(tf(parent, "base", pose, stamp), static=False)
        return tree.lookup(parent, "base", START_NS + asked_ms * MS)[0, 3]

    assert x_after("odom", yaw(0, x=1), None, 0) == 1
    assert x_after("odom", yaw(0, x=2), 100, 100) == 2
    assert x_after("odom", yaw(0, x=3), None, 100) == 2
    with pytest.raises(MissingTransformError):  # no blend of poses in two parents
        x_after("dock", yaw(0, x=4), 200, 150)
    with pytest.raises(MissingTransformError, match="still published"):
        x_after("dock", yaw(0, x=5), 9000, 4000)
    with pytest.raises(MissingTransformError, match="quaternion of length 1"):
        x_after("map", (0, 0, 0, 0, 0, 1.57, 1), 9100, 9100)


def test_a_sweep_taken_while_turning_is_moved_to_the_exposure():
    rig, place, turn_rate = new_rig(), simulation.place_named("warehouse"), 1.5
    still = simulation.scan(place, place.pose(1000))
    cloud = np.zeros(len(still), [(name, "f4") for name in ("x", "y", "z", "time")])
    cloud["time"] = np.linspace(-0.1, 0, len(still))
    turned = (still["x"] + 1j * still["y"]) * np.exp(-1j * turn_rate * cloud["time"])
    cloud["x"], cloud["y"], cloud["z"] = turned.real, turned.imag, still["z"]
    message = messages.cloud(make, head(frame="lidar"), cloud)
    rig.tf.add(tf("lidar", "camera_optical", (0, 0, -0.1, -0.5, 0.5, -0.5, 0.5)), static=True)
    assert share_right(labels_of(rig, message), view()[1]) < 0.8
    for offset_ms in range(-200, 200, 20):
        rig.tf.add(
            tf("odom", "lidar", yaw(turn_rate * offset_ms / 1000), START_NS + offset_ms * MS),
            static=False,
        )
    assert share_right(labels_of(rig, message), view()[1]) > 0.94


def test_depth_images_of_another_size_or_another_camera():
    rig, place = new_rig(), simulation.place_named("warehouse")
    half = view(camera=CAMERA.resized(160, 120))[1]
    assert (
        share_right(labels_of(rig, messages.image(make, head(), half, "32FC1")), view()[1]) > 0.95
    )

    pose, other = place.pose(1000), Camera.centred(212, 120, 120.0)
    beside = simulation.Pose(
        pose.x + 0.08 * np.sin(pose.yaw), pose.y - 0.08 * np.cos(pose.yaw), pose.yaw
    )
    depth = messages.image(
        make, head(frame="depth"), simulation.render(place, beside, other)[1], "32FC1"
    )
    rig.tf.add(tf("camera_optical", "depth", yaw(0, x=0.08)), static=True)
    rig.depth_calibration.update(messages.camera_info(make, head(), other))
    assert share_right(labels_of(rig, depth), view()[1]) > 0.94


def test_background_between_near_beams_is_removed_and_the_ground_is_kept():
    depth = np.zeros((240, 320), np.float32)
    depth[40:100:8, 100:200:2], depth[44:92:8, 104:196:2] = 2.0, 10.0
    rows = np.arange(124, 240, 8)
    depth[rows, ::2] = (1.5 * 260 / (rows - 119.5))[:, None]
    assert np.array_equal(remove_hidden(depth, CAMERA), np.where(depth == 10, 0, depth))


def test_the_nearest_point_wins_and_points_behind_are_dropped():
    depth = project(np.array([[0, 0, 5], [0, 0, 2], [0, 0, 9], [0.1, 0, -1]], np.float32), CAMERA)
    assert depth[depth > 0].tolist() == [2]


def pair_up(events, **settings):
    """Events are (kind, stamp, arrival) in ms. Returns the pairer, and the pairs' stamps."""
    pairer, pairs = Pairer(new_rig(), PairingSettings(**settings), range_labels), []
    for kind, stamp_ms, arrival_ms in events:
        # Each range image holds its own stamp, to tell afterwards which was taken.
        pixels = np.full((24, 32), 1 + stamp_ms % 10_000, np.float32)
        message = messages.image(make, head(stamp_ms * MS), pixels, "32FC1")
        (pairer.add_image if kind == "image" else pairer.add_ranges)(message, arrival_ms * MS)
        pairs += pairer.pairs()
    pairs += pairer.pairs(final=True)
    return pairer, [(int(p.identity) // MS, int(p.labels(CAMERA)[0, 0]) - 1) for p in pairs]


@given(st.integers(20, 100), st.integers(20, 100), st.integers(0, 99), st.integers(-400, 400))
def test_pairs_do_not_depend_on_latency(image_period, range_period, phase, latency):
    def pairs(delay):
        images = [("image", t, t + 500) for t in range(1000, 3000, image_period)]
        ranges = [("range", t, t + 500 + delay) for t in range(1000 + phase, 3000, range_period)]
        return pair_up(sorted(images + ranges, key=lambda event: event[2]))[1]

    found = pairs(latency)
    assert found == pairs(0)
    assert len(found) >= 2000 // max(image_period, range_period) - 3
    assert all(abs(image - ranges) <= 55 for image, ranges in found)
    assert all(len(set(side)) == len(found) for side in zip(*found, strict=True))


def test_a_looping_bag_and_zero_stamps_keep_pairing():
    lap = [(kind, t, t) for t in range(1000, 3000, 100) for kind in ("image", "range")]
    assert len(pair_up(lap + lap)[1]) == 40
    assert len(pair_up([(kind, 0, arrival) for kind, _, arrival in lap])[1]) == 20


def test_a_lidar_on_its_own_clock_is_explained_and_the_remedy_works():
    events = [
        (kind, t + 37_000 * (kind == "range"), t)
        for t in range(1000, 3000, 100)
        for kind in ("image", "range")
    ]
    pairer, pairs = pair_up(events)
    assert not pairs and "range_offset_s to about -37.000" in pairer.why_no_pairs()
    assert len(pair_up(events, range_offset_s=-37.0)[1]) == 20


def test_streams_that_never_coincide_or_that_pause_are_not_blamed_on_clocks():
    pairer, _ = pair_up([("image", 1000, 1040), ("range", 2270, 2270)])
    assert "about 1.270 s apart" in pairer.why_no_pairs()
    assert "range_offset_s" not in pairer.why_no_pairs()
    paused = [("image", 1000, 1000), *(("range", t, t) for t in range(1000, 6000, 100))]
    assert "camera has sent nothing for 4.9 s" in pair_up(paused)[0].why_no_pairs()
    assert "stamps agree" in pair_up([*paused, ("image", 5900, 5900)])[0].why_no_pairs()
