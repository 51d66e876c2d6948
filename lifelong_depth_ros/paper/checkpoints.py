"""Importing the checkpoints of the paper's authors, without running any code in them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.backbones import RESNET34
from lifelong_depth_ros.model.metres import UNCALIBRATED
from lifelong_depth_ros.model.networks import WEIGHTS_PREFIX, weights_of
from lifelong_depth_ros.model.rays import REFERENCE_FOCAL_PX
from lifelong_depth_ros.paper.resnet import STAGES, PaperEncoder, PaperHead
from lifelong_depth_ros.sensors.limits import check_file_size
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.environments import Environment
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.records import Record, check_name

# The file records no camera. For the paper's data sets: the input's area, its focal length in
# pixels, and a usual median depth, which turns the head's s into metres.
DATA_SETS = {
    "nyu": (304 * 228, 259.5, 2.5),
    "scannet": (304 * 228, 289.0, 1.7),
    "kitti": (1242 * 375, 721.5, 12.0),
}
RENAMES = (
    (r"^module\.", ""),
    (r"^E\.", "trunk."),
    (r"^MFF\.att(\d)\.1\.", lambda found: f"stages.{int(found[1]) - 1}.squeeze."),
    (r"^MFF\.att(\d)\.3\.", lambda found: f"stages.{int(found[1]) - 1}.excite."),
    (r"^MFF\.up(\d)\.conv1\.", lambda found: f"stages.{int(found[1]) - 1}.reduce.0."),
    (r"^MFF\.up(\d)\.bn1\.", lambda found: f"stages.{int(found[1]) - 1}.reduce.1."),
    (r"^MFF\.conv\.", "mix.0."),
    (r"^MFF\.bn\.", "mix.1."),
    (r"^(task\d+\.\w+)\.conv0\.", r"\1.0."),
    (r"^(task\d+\.\w+)\.bn0\.", r"\1.1."),
    (r"^(task\d+\.\w+)\.conv2\.", r"\1.3."),
)


def our_name(key: str) -> str:
    for pattern, replacement in RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _read(path: Path) -> dict[str, Tensor]:
    check_file_size(path, path.stat().st_size)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {our_name(key): value for key, value in content.get("state_dict", content).items()}
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise DepthError(
            f"{path} is not a checkpoint of plain tensors: it is damaged, or it holds code, which "
            "is never run. Save it as torch.save({'state_dict': model.state_dict()}, path)."
        ) from error


def import_checkpoint(store: Store, path: Path, names: Sequence[str]) -> None:
    state = _read(path)
    tasks = {key.partition(".")[0] for key in state if key.startswith("task")}
    if len(set(names)) != len(names) or len(names) != len(tasks) or not tasks:
        raise DepthError(
            f"{path} has {len(tasks)} heads. Give each its own name in learning order, for "
            "example --name nyu --name kitti."
        )
    encoder, heads = PaperEncoder(), [PaperHead() for _ in names]
    try:
        encoder.load_state_dict({k: v for k, v in state.items() if not k.startswith("task")})
        for index, head in enumerate(heads):
            prefix = f"task{index}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            head.load_state_dict(dict(head.named_buffers(recurse=False)) | own)
    except RuntimeError as error:
        raise DepthError(f"{path} does not hold the paper's ResNet-34 network.") from error

    files = [tensors.encode(tensors.prefixed(weights_of(encoder), WEIGHTS_PREFIX))]
    records, length = {}, STAGES[-1][0]
    for name, head in zip(names, heads, strict=True):
        pixels, focal_px, median_m = DATA_SETS.get(check_name(name), (RESNET34.pixels[1], 0, 2.5))
        head.median_m.fill_(median_m)
        if focal_px:
            head.start_at(median_m, math.log(focal_px / REFERENCE_FOCAL_PX), -math.inf)
        nothing = np.zeros((0, length))
        files.append(
            Environment(weights_of(head), nothing, np.zeros(length), UNCALIBRATED).encode()
        )
        records[name] = Record(
            tensors.digest(files[-1]), tensors.digest(files[0]), pixels, "import"
        )
    store.commit(RESNET34.name, records, files)
