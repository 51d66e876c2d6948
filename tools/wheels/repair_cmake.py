"""Points the ROS wheels' CMake exports at this Python, not at the machine that built them."""

import re
import sys
import sysconfig
from pathlib import Path

import numpy

for path in Path(sys.prefix).glob("share/*/cmake/*.cmake"):
    text = path.read_text()
    repaired = re.sub(r'/[^;"]*/numpy/_?core/include', lambda _: numpy.get_include(), text)
    repaired = re.sub(
        r'/opt/[^;"]*/include/python3[.\d]*', lambda _: sysconfig.get_path("include"), repaired
    )
    if repaired != text:
        path.write_text(repaired)
