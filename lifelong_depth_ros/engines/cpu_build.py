"""Builds the fastest CPU engine that agrees with plain torch. Run as a process by cpu_engine."""

import contextlib
import json
import platform
import sys
import timeit
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.engines.cpu_engine import CompiledGraphs, checksum
from lifelong_depth_ros.engines.onnx_graphs import to_onnx
from lifelong_depth_ros.engines.quantise import quantise
from lifelong_depth_ros.engines.ranges import RANGES_PREFIX
from lifelong_depth_ros.engines.reference import TOLERANCES, Reference
from lifelong_depth_ros.engines.runtime import FLOATS, OPTIONS, core, ov
from lifelong_depth_ros.errors import DepthError, explain
from lifelong_depth_ros.model.backbones import ASSETS
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.store import tensors
from lifelong_depth_ros.store.files import write_atomically

# Without VNNI instructions, sums of 8-bit products saturate unless weights keep to 7 bits.
WEIGHT_LIMITS = (127, 63)


class _AllMaps(torch.nn.Module):
    """Keeps the head's optional argument out of the traced graph."""

    def __init__(self, head: torch.nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: torch.Tensor, rays: torch.Tensor) -> Any:
        return self.head(features, rays)


def activation_ranges(source: EncoderSource) -> Tensors:
    if not source.backbone.activation_ranges or platform.machine() != "x86_64":
        return {}
    path = Path(source.trained_file or ASSETS / source.backbone.activation_ranges)
    content = tensors.read(path, "Reinstall lifelong_depth_ros.")[0]
    return {name: item for name, item in content.items() if name.startswith(RANGES_PREFIX)}


def compile_graph(graph: Any, full: bool) -> Any:
    """Left to itself, OpenVINO takes bf16 or fp16 where the processor has them."""
    if not full:
        # It cannot compile bf16 where that is announced but switched off.
        with contextlib.suppress(RuntimeError):
            return core().compile_model(graph, "CPU", OPTIONS)
    return core().compile_model(graph, "CPU", OPTIONS | {FLOATS: "f32"})


def build(source: EncoderSource, size: tuple[int, int], lowest: str, path: Path) -> None:
    reference = Reference(source, size)
    image, rays = torch.tensor(reference.image[None]), torch.tensor(reference.rays[None])
    encoder_onnx = to_onnx(reference.encoder, {"image": image}, ["features", "embedding"])
    head_inputs = {"features": reference.features, "rays": rays}
    head_onnx = to_onnx(
        _AllMaps(reference.head), head_inputs, ["log_depth", "log_sigma", "validity"], False
    )
    ranges = activation_ranges(source) if lowest == "auto" else {}

    @cache
    def encoder_in(precision: str, weight_limit: int) -> Any:
        graph = core().read_model(encoder_onnx)
        if weight_limit:
            quantise(graph, reference.encoder, ranges, weight_limit)
        return compile_graph(graph, precision == "full")

    @cache
    def heads_in(full: bool) -> dict[bool, Any]:
        head = core().read_model(head_onnx)
        depth_only = ov.Model(head.get_results()[::2], head.get_parameters())
        return {False: compile_graph(depth_only, full), True: compile_graph(head, full)}

    candidates = [("int8", limit) for limit in WEIGHT_LIMITS if ranges]
    # On older processors, 8-bit sums can be slower than floats.
    if candidates and _floats(int8 := encoder_in(*candidates[0])) == "f32":
        is_slower = _seconds(encoder_in("full", 0), reference.image) < _seconds(
            int8, reference.image
        )
        candidates = [] if is_slower else candidates
    for precision, limit in [*candidates, *[("half", 0)] * (lowest != "full"), ("full", 0)]:
        encoder = encoder_in(precision, limit)
        heads = heads_in("full" in (precision, source.backbone.head_precision))
        name = f"OpenVINO, {'int8 and ' * bool(limit)}{_floats(encoder)}"
        disagreement = reference.disagreement(CompiledGraphs(encoder, heads, name, 0.0))
        if disagreement <= TOLERANCES[precision]:
            compiled = {"encoder": encoder, "depth_only": heads[False], "with_sigma": heads[True]}
            blobs = {part: _blob(model) for part, model in compiled.items()}
            description = {"name": name, "disagreement": disagreement, "checksum": checksum(blobs)}
            types = {part: _floats(model) for part, model in compiled.items()}
            write_atomically(path, tensors.encode(blobs, **description, floats=types))
            return
    raise DepthError("OpenVINO's results disagree with torch's. Reinstall or upgrade openvino.")


def _seconds(encoder: Any, image: Array) -> float:
    return min(timeit.repeat(lambda: encoder(image[None]), number=1, repeat=8))


def _floats(compiled: Any) -> str:
    return str(compiled.get_property(FLOATS).get_type_name())


def _blob(compiled: Any) -> Array:
    return np.frombuffer(compiled.export_model().getbuffer(), np.uint8)


if __name__ == "__main__":
    fields, (width, height), wanted, target = json.loads(sys.argv[1])
    try:
        build(EncoderSource(**fields), (width, height), wanted, Path(target))
    except Exception as error:
        sys.exit(explain(error))
