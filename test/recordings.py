"""Simulated messages and bags for the tests."""

import cv2
import numpy as np

from lifelong_depth_ros.sensors import messages
from lifelong_depth_ros.sources import simulation
from lifelong_depth_ros.sources.bag_writer import writing_bag
from lifelong_depth_ros.sources.bags import make

START_NS, PERIOD_NS = 1_700_000_000 * 10**9, 10**8
CAMERA = simulation.CAMERA


def head(stamp_ns=START_NS, frame=simulation.CAMERA_FRAME, make=make):
    return messages.header(make, stamp_ns, frame)


def tf(parent, child, pose, stamp_ns=START_NS):
    return messages.transform(make, head(stamp_ns, parent), child, pose)


def view(place="warehouse", step=1000, camera=CAMERA):
    """An image and its true depth."""
    world = simulation.place_named(place)
    return simulation.render(world, world.pose(step), camera)


def compressed(picture, text, suffix=".png", prefix=b"", make=make, header=None):
    data = np.frombuffer(prefix + cv2.imencode(suffix, picture)[1].tobytes(), np.uint8)
    return make(messages.COMPRESSED_IMAGE, header=header or head(make=make), format=text, data=data)


def drive(place, steps):
    """Topic, time of arrival and message."""
    yield "/tf_static", START_NS, simulation.mounting(make)
    for index, step in enumerate(steps):
        stamp = START_NS + index * PERIOD_NS
        for topic, message in simulation.sensor_messages(
            make, simulation.place_named(place), step, stamp
        ):
            yield f"/{topic.lstrip('/')}", stamp, message


def write_bag(path, items, storage="mcap"):
    with writing_bag(path, storage) as bag:
        for item in items:
            bag.write(*item)
    return path


def write_drive(path, place, steps, storage="mcap"):
    return write_bag(path, drive(place, steps), storage)


def rgbd_drive(place, steps, labels=lambda step, depth: depth):
    """With a depth camera instead of the LiDAR. `labels` may spoil its readings."""
    for index, step in enumerate(steps):
        stamp, (image, depth) = START_NS + index * PERIOD_NS, view(place, step)
        yield "/camera_info", stamp, messages.camera_info(make, head(stamp), CAMERA)
        yield "/image", stamp, messages.image(make, head(stamp), image, "rgb8")
        yield "/range", stamp, messages.image(make, head(stamp), labels(step, depth), "32FC1")
