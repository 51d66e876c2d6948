"""Bare DDS transport: answers each image with ready-made messages of the depth node's sizes."""

import contextlib
from functools import cache

import rclpy
from rclpy.executors import SingleThreadedExecutor

from lifelong_depth_ros.arrays import Message
from lifelong_depth_ros.inference.estimator import Estimate
from lifelong_depth_ros.inference.outputs import TYPES, estimate_messages
from lifelong_depth_ros.nodes.client import ANSWER
from lifelong_depth_ros.nodes.conversions import interface, make
from lifelong_depth_ros.nodes.inputs import qos
from lifelong_depth_ros.nodes.running import ros
from lifelong_depth_ros.sensors.messages import IMAGE, header


@cache
def answers(size: tuple[int, int]) -> dict[str, Message]:
    return dict(estimate_messages(make, header(make, 0, ""), Estimate.unknown(size, ""), ANSWER))


def echo(image: Message) -> None:
    for topic, message in answers((image.width, image.height)).items():
        message.header = image.header
        publishers[topic].publish(message)


with contextlib.suppress(KeyboardInterrupt), ros():
    node = rclpy.create_node("echo")
    publishers = {
        topic: node.create_publisher(interface(TYPES[topic]), topic, qos(2)) for topic in ANSWER
    }
    node.create_subscription(interface(IMAGE), "image", echo, qos(1))
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while True:
        executor.spin_once(timeout_sec=0.2)
