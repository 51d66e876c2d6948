import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lifelong_depth_ros"
# Each folder may import from those before it. The last four form one layer.
ORDER = "sensors evidence model store engines inference learning paper jobs".split()  # noqa: SIM905


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_one_way(folder):
    allowed = {*ORDER[: ORDER.index(folder) + 1], *(path.stem for path in PACKAGE.glob("*.py"))}
    for path in (PACKAGE / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{PACKAGE.name}."):
                assert node.module.split(".")[1] in allowed, f"{path.name} imports {node.module}"
