"""What tf says about a camera, turning it upright, the floor and obstacle scores."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import CAMERA, PERIOD_NS, START_NS, drive, head, tf, view, write_bag

from lifelong_depth_ros.evaluation.panels import AMBER, RED, view_from_above
from lifelong_depth_ros.evidence.floor import FloorCheck, fit_floor
from lifelong_depth_ros.metrics import Average, score_image
from lifelong_depth_ros.sensors import messages
from lifelong_depth_ros.sensors.camera import Camera, Lens
from lifelong_depth_ros.sensors.frames import Frame, Labelled, has_moved
from lifelong_depth_ros.sensors.mounting import Mounting
from lifelong_depth_ros.sensors.rectify import rectify
from lifelong_depth_ros.sensors.rig import Rig
from lifelong_depth_ros.sensors.upright import turned, turned_camera, upright_turns
from lifelong_depth_ros.settings import CameraSettings, ObstacleSettings
from lifelong_depth_ros.sources.bag_source import DECODERS
from lifelong_depth_ros.sources.bags import make
from lifelong_depth_ros.sources.opening import open_source
from lifelong_depth_ros.sources.simulation import OPTICAL_IN_BASE

IMAGE, DEPTH = view()
STILL = (0, 0, 0, 1)
LEVEL = replace(CAMERA, mounting=Mounting(1.0))


def link(z, pitch=0.0, roll=0.0):
    """The pose of an x-forward frame, with a URDF's angles."""
    (cp, sp), (cr, sr) = ((math.cos(a / 2), math.sin(a / 2)) for a in (pitch, roll))
    return (0, 0, z, cp * sr, sp * cr, -sp * sr, cp * cr)


def rig_with(*links, camera=CAMERA, **settings):
    rig = Rig(DECODERS, CameraSettings(**settings), "/image")
    rig.calibration.update(messages.camera_info(make, head(), camera))
    for item in links:
        rig.tf.add(tf(*item), static=True)
    return rig


def frame_of(rig, frame="optical", stamp_ns=START_NS):
    return rig.frame(messages.image(make, head(stamp_ns, frame), IMAGE, "rgb8"))


def optical(parent, z=0.0):
    return parent, "optical", (0, 0, z, *OPTICAL_IN_BASE)


@given(st.floats(0.1, 5), st.floats(-1.4, 1.4), st.floats(-3, 3))
def test_the_mounting_is_that_of_the_urdf(height, pitch, roll):
    rig = rig_with(("base_link", "mount", link(height, pitch, roll)), optical("mount"))
    camera = frame_of(rig).camera.resized(64, 48).rectified()
    assert list(vars(camera.mounting).values()) == pytest.approx([height, pitch, roll], abs=1e-6)
    pixel = np.array([9]), np.array([40]), np.array([2.0])
    in_base = rig.tf.lookup("base_link", "optical", 0) @ np.append(camera.back_project(*pixel), 1)
    expected = -in_base[1], in_base[2], in_base[0]
    assert np.ravel(camera.level_points(*pixel)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("links", "settings"),
    [
        ([("base_footprint", "base_link", link(0.3)), optical("base_link", 0.7)], {}),
        ([("base_link", "base_footprint", link(-1.2)), optical("base_link", -0.2)], {}),
        ([optical("r2/base_link", 1), ("r1/base_link", "r1/base_footprint", link(-9))], {}),
        ([optical("chassis", 1)], {"base_frame": "/chassis"}),
    ],
)
def test_the_ground_is_found_on_real_robots(links, settings):
    rig = rig_with(*links, **settings)
    assert frame_of(rig).camera.mounting.height_m == pytest.approx(1)
    assert not rig.why_no_mounting("optical", START_NS)


def test_no_mounting_is_explained_and_the_attitude_still_turns_the_image():
    assert frame_of(rig_with()).camera == CAMERA
    assert "No transform" in rig_with().why_no_mounting("optical", START_NS)
    rig = rig_with(("base_link", "mount", link(-0.1, roll=math.pi)), optical("mount"))
    camera = frame_of(rig).camera
    assert camera.mounting is None and upright_turns(camera) == 2
    assert "base_footprint" in rig.why_no_mounting("optical", START_NS)


def test_late_tf_serves_and_tf_that_stopped_does_not():
    rig = rig_with(optical("mount"))
    for step in range(3):
        stamp = START_NS + step * PERIOD_NS
        rig.tf.add(tf("base_link", "mount", link(1, step / 10), stamp), static=False)
        rig.tf.add(tf("odom", "base_link", (step, 0, 0, *STILL), stamp), static=False)
    first, late, stale = (frame_of(rig, stamp_ns=START_NS + n * PERIOD_NS) for n in (0, 3, 9))
    assert late.camera.mounting.pitch == pytest.approx(0.2) and stale.camera.mounting is None
    assert has_moved(first.pose, late.pose)
    assert not has_moved(late.pose, late.pose) and not has_moved(first.pose, stale.pose)


def test_a_bag_gives_each_frame_its_mounting_although_tf_comes_later(tmp_path):
    items = [
        (topic, arrival + (topic == "/tf") * 3 * PERIOD_NS // 2, message)
        for topic, arrival, message in drive("avenue", range(3))
    ]
    with open_source(write_bag(tmp_path / "bag", sorted(items, key=lambda i: i[1]))) as source:
        frames = [*source.frames(), *(item.frame() for item in source.labelled())]
    assert [frame.camera.mounting.height_m for frame in frames] == pytest.approx([1.6] * 6)
    assert [frame.pose[0, 3] for frame in frames] == pytest.approx([0, 2, 4] * 2)


@pytest.mark.parametrize(
    ("frame", "links", "is_body"),
    [
        ("camera", [("base_link", "camera", link(1))], True),
        ("camera", [("base_link", "camera", link(1, pitch=0.7))], True),
        ("camera", [("laser", "camera", link(0))], True),
        ("camera", [optical("camera")], True),
        ("camera_link", [("base_link", "camera_link", link(1, roll=math.pi / 2))], True),
        ("camera_link", [("base_link", "camera_link", link(1, roll=math.pi))], True),
        ("camera_link", [], True),
        ("camera_link", [("base_link", "camera_link", (0, 0, 1, *OPTICAL_IN_BASE))], False),
        ("camera", [("base_link", "camera", (0, 0, 1, *OPTICAL_IN_BASE))], False),
        ("camera", [("base_link", "camera", (0, 0, 1, -(0.5**0.5), 0, 0, 0.5**0.5))], False),
        ("camera", [("camera", "tof", link(0.02))], False),
        ("camera", [], False),
    ],
)
def test_the_axes_come_from_tf_before_the_name(frame, links, is_body):
    assert frame_of(rig_with(*links), frame).body_axes == is_body
    other = "optical" if is_body else "body"
    assert frame_of(rig_with(*links, camera_axes=other), frame).body_axes != is_body


@pytest.mark.parametrize(
    ("frame", "links", "x"),
    [
        ("left_optical", [], 0.12),
        ("left_optical", [("left_optical", "right_optical", (0.12, 0, 0, *STILL))], 0.12),
        ("right_optical", [], 0),
        ("infra2_optical", [("infra1_optical", "infra2_optical", (0.12, 0, 0, *STILL))], 0),
    ],
)
def test_a_stereo_baseline_is_applied_exactly_once(frame, links, x):
    camera = frame_of(rig_with(*links, camera=replace(CAMERA, shift=(-0.12, 0, 0))), frame).camera
    point = camera.back_project(np.array([camera.cx]), np.array([camera.cy]), np.array([2.0]))
    assert point[0] == pytest.approx([x, 0, 2])


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_samples_of_a_turned_camera_are_upright(turns):
    mounted = replace(CAMERA, cx=150.0, fy=250.0, mounting=Mounting(0.9, 0.1, 0.05))
    frame = Frame(turned(IMAGE, turns), turned_camera(mounted, turns))
    sample = Labelled(lambda: frame, lambda _: turned(DEPTH, turns)).sample()
    assert np.array_equal(sample.image, IMAGE) and np.array_equal(sample.depth, DEPTH)
    assert sample.camera.unmounted() == mounted.unmounted()
    assert sample.camera.mounting.rotation == pytest.approx(mounted.mounting.rotation)


def test_turning_and_rectifying_commute():
    distortion = (-0.2, 0.05, 0.01, -0.02, 0, 0, 0, 0, 0.01, 0.004, -0.02, 0.003, 0, 0)
    lens = Lens(Camera(320, 240, 270, 280, 150, 125), distortion)
    rotation = tuple(cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0].ravel())
    camera = replace(CAMERA, lens=lens, rotation=rotation)
    first = rectify(turned(IMAGE, 1), turned_camera(camera, 1), (240, 320))
    assert cv2.absdiff(first, turned(rectify(IMAGE, camera, camera.size), 1)).mean() < 0.1


def ground(mounting, wall_m=8.0):
    """The depth of a floor, up to a wall that faces the camera."""
    rows, columns = np.indices((240, 320))
    dip = (
        1
        - replace(CAMERA, mounting=replace(mounting, height_m=1)).level_points(columns, rows, 1)[1]
    )
    return np.minimum(mounting.height_m / dip.clip(1e-6), wall_m).astype("f4")


def verdict(mountings, parked=False):
    check, said = FloorCheck(), []
    for index, mounting in enumerate(mountings):
        check.add(ground(mounting, 8 if parked else 6 + 3 * (index % 2)), LEVEL)
        said.append(check.disagreement())
    return max(said, key=len)


@pytest.mark.parametrize(
    ("true", "words"),
    [
        (Mounting(1.3), "1.30 m high, not 1.00 m."),
        (Mounting(1, pitch=0.1), "is pitched 5.7° further down."),
        (Mounting(1, roll=-0.1), "is rolled 5.7° further left."),
    ],
)
def test_a_floor_that_persistently_disagrees_with_tf_is_reported(true, words):
    assert words in verdict([true] * 14)


def test_ramps_camber_braking_and_a_hidden_floor_raise_no_alarm():
    level, ramp, table = Mounting(1), Mounting(1.2, pitch=0.15), Mounting(0.3)
    assert not verdict([level] * 4 + [ramp] * 9 + [level] * 4)
    assert not verdict([Mounting(1.05, pitch=0.03, roll=0.04)] * 14)
    assert not verdict([table] * 14, parked=True)
    assert fit_floor(ground(level, wall_m=1.5), LEVEL) is None
    assert fit_floor(ground(level) * (np.arange(240) == 201)[:, None], LEVEL) is None
    assert fit_floor(np.full((240, 320), np.nan), LEVEL) is None


def with_box(distance_m, left=100, height_m=0.6):
    depth = ground(LEVEL.mounting, wall_m=9)
    top, bottom = (round(CAMERA.cy + CAMERA.fy * (1 - z) / distance_m) for z in (height_m, 0))
    depth[top:bottom, left : left + 40] = distance_m
    return depth


@pytest.mark.parametrize(
    ("depth", "expected"),
    [
        (with_box(3.3), (0, 0)),
        (with_box(3.9), (1, 0)),
        (with_box(3, height_m=0.15), (1, 0)),
        (np.full((240, 320), np.nan, "f4"), (1, 0)),
        (with_box(2.3), (0, 1)),
        (with_box(3, left=180), (0.5, 0.5)),
    ],
)
def test_obstacles_are_missed_or_phantoms(depth, expected):
    scores = score_image(depth, None, with_box(3), LEVEL)
    assert (scores["missed"], scores["phantom"]) == expected
    assert "missed" not in score_image(depth, None, with_box(3), CAMERA)


def test_the_view_from_above_marks_errors_on_their_side():
    picture = view_from_above(LEVEL, with_box(3), with_box(3, left=180), ObstacleSettings())
    missed, phantom = (np.nonzero((picture == colour).all(-1))[1] for colour in (RED, AMBER))
    assert missed.max() < picture.shape[1] / 2 < phantom.min()


def test_two_stray_pixels_are_no_obstacle_and_bearings_are_pooled():
    truth, average = with_box(3), Average()
    depth = truth.copy()
    depth[100:102, 300] = 1
    assert score_image(depth, None, truth, LEVEL)["phantom"] == 0
    average.add({"missed": 1.0, "phantom": 0.0, "bearings": 1})
    average.add({"missed": 0.0, "phantom": 0.0, "bearings": 9})
    assert average.scores()["missed"] == 0.1
