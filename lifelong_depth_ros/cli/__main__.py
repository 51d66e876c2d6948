"""Runs the command as `python -m lifelong_depth_ros.cli`, which is how torchrun starts it."""

import sys

from lifelong_depth_ros.cli.main import main

sys.exit(main())
