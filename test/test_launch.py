"""The launch files, where ROS's own tools are installed."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from lifelong_depth_ros.nodes.launching import stay_on_this_machine

pytestmark = pytest.mark.skipif(not shutil.which("ros2"), reason="the ROS wheels lack ros2 launch")
LAUNCH = ["ros2", "launch", "lifelong_depth_ros"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.fixture(autouse=True)
def private_domain():
    stay_on_this_machine()


def test_launch_then_call_the_service(learned):
    command = [
        "timeout",
        "--foreground",
        "120",
        *LAUNCH,
        "lifelong_depth.launch.py",
        f"store:={learned}",
        "namespace:=front",
        f"params_file:={Path(__file__).parents[1]}/config/lifelong_depth.yaml",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launch:
        try:
            service = [
                "/front/learner_node/learn_environment",
                "lifelong_depth_ros/srv/LearnEnvironment",
            ]
            assert (
                "accepted=True" in run("ros2", "service", "call", *service, "{name: yard}").stdout
            )
            setting = [
                "ros2",
                "param",
                "set",
                "--no-daemon",
                "--spin-time",
                "3",
                "/front/depth_node",
                "environment",
            ]
            assert "successful" in run(*setting, "avenue").stdout
            assert "Known: avenue" in run(*setting, "attic").stderr
        finally:
            launch.send_signal(signal.SIGINT)
            output = launch.communicate(timeout=30)[0]
    assert output.count("finished cleanly") == 2 and "Traceback" not in output


def test_replay_prints_scores_and_exits(learned, drives):
    played = run(*LAUNCH, "replay.launch.py", f"bag:={drives / 'avenue_test'}", f"store:={learned}")
    assert (
        played.returncode == 0 and "10 frames played" in played.stdout and "δ1 0." in played.stdout
    )
    missing = run(*LAUNCH, "replay.launch.py", "bag:=nowhere")
    assert missing.returncode == 1 and "nowhere does not exist" in missing.stdout
    assert "Traceback" not in missing.stdout + missing.stderr
