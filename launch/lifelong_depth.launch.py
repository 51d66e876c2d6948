"""Starts the depth node and the learner."""

from typing import Any

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

TOPICS = {
    "image": "The camera's Image or CompressedImage topic.",
    "camera_info": "Its CameraInfo. Empty: the image's sibling.",
    "points": "A LiDAR's PointCloud2, for learning.",
    "scan": "A LaserScan, for learning.",
    "depth_reference": "A depth camera's image, for learning.",
    "tf": "Stands in for /tf.",
    "tf_static": "Stands in for /tf_static.",
}
# Left empty, these keep the value from params_file, or their default.
PARAMETERS = {
    "environment": "The head to use, or auto.",
    "store": "Folder of models and samples.",
    "device": "auto, cpu, cuda or cuda:N.",
    "backbone": "A new store's encoder, such as dinov2-base.",
    "weights": "Folder with encoder weights, for a robot without a network.",
    "calibration": "ROS calibration YAML, used instead of CameraInfo.",
    "image_is": "auto, raw or rectified.",
    "base_frame": "The robot's tf frame, which gives the camera's mounting.",
    "odom_frame": "The tf frame in which the robot moves.",
}
OTHERS = {
    "namespace": ("", "Namespace of both nodes and their topics."),
    "params_file": ("", "YAML file of parameters, such as a copy of config/lifelong_depth.yaml."),
    "learner": ("true", "Whether to start the learner."),
    "use_sim_time": ("false", "Whether to follow /clock."),
}


def nodes(context: Any) -> list[Node]:
    given = context.launch_configurations
    remappings = [
        (f"/{name}" if "tf" in name else name, given[name]) for name in TOPICS if given[name]
    ]
    values: dict[str, Any] = {
        name: ParameterValue(given[name], value_type=str) for name in PARAMETERS if given[name]
    }
    if given["use_sim_time"].lower() == "true":
        values["use_sim_time"] = True
    files = [given["params_file"]] if given["params_file"] else []
    programs = (
        ["depth_node", "learner_node"] if given["learner"].lower() == "true" else ["depth_node"]
    )
    return [
        Node(
            package="lifelong_depth_ros",
            executable=program,
            name=program,
            namespace=given["namespace"],
            parameters=[*files, values] if values else files,
            remappings=remappings,
            output="screen",
        )
        for program in programs
    ]


def generate_launch_description() -> LaunchDescription:
    arguments = {name: ("", text) for name, text in (TOPICS | PARAMETERS).items()} | OTHERS
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=text)
        for name, (default, text) in arguments.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=nodes)])
