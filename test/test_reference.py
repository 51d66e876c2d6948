"""What is stated in two places for two audiences stays the same in both."""

import re
import runpy
from pathlib import Path

from lifelong_depth_ros.inference.outputs import ENVIRONMENT_DEFINITION
from lifelong_depth_ros.jobs.requests import Ending
from lifelong_depth_ros.nodes.conversions import own

ROOT = Path(__file__).parents[1]


def test_the_settings_page_and_the_parameter_file_are_current():
    for path, content in runpy.run_path(str(ROOT / "tools/write_reference.py"))["FILES"].items():
        assert path.read_text() == content(), "run tools/write_reference.py"


def test_the_ros_free_definitions_match_the_messages():
    text = re.sub("#.*", "", (ROOT / "msg/Environment.msg").read_text())
    assert text.split() == ENVIRONMENT_DEFINITION.split()
    assert all(getattr(own("msg/LearnResult"), ending.name) == ending for ending in Ending)
