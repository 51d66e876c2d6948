"""One environment as a single ONNX graph, for TensorRT and other runtimes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lifelong_depth_ros.engines.onnx_graphs import to_onnx
from lifelong_depth_ros.model.base import Encoder, Head
from lifelong_depth_ros.model.networks import load_encoder, load_head
from lifelong_depth_ros.model.rays import rays
from lifelong_depth_ros.sensors.camera import Camera
from lifelong_depth_ros.store.environments import Environment, encoder_source
from lifelong_depth_ros.store.files import write_atomically
from lifelong_depth_ros.store.models import Store


class _Network(nn.Module):
    def __init__(self, encoder: Encoder, head: Head, grid: Tensor) -> None:
        super().__init__()
        self.encoder, self.head, self.grid = encoder, head, grid

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_depth, log_sigma, validity = self.head(self.encoder(image)[0], self.grid)
        return log_depth.exp(), (log_depth + log_sigma).exp(), validity.sigmoid()


def export_onnx(
    store: Store, name: str, camera: Camera, path: Path, weights: str = ""
) -> tuple[int, int]:
    """The camera is built into the graph. Returns the width and height of its input."""
    record = store.require(name)
    source = encoder_source(store, record, weights)
    backbone = source.backbone
    size = backbone.input_size(camera.size, record.pixels)
    encoder = load_encoder(source)
    encoder.specialise(size)
    environment = Environment.read(store, record)
    grid = rays(environment.mounted(camera).resized(*size), backbone.cell)
    network = _Network(encoder, load_head(backbone, environment.head), torch.tensor(grid[None]))
    image = torch.zeros(1, size[1], size[0], 3)
    write_atomically(
        path, to_onnx(network, {"image": image}, ["depth", "raw_uncertainty", "support"])
    )
    return size
