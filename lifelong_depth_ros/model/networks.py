"""Building torch modules from stored weights, and back."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from lifelong_depth_ros.arrays import Tensors
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.backbones import Backbone, class_named
from lifelong_depth_ros.model.base import Encoder, Head
from lifelong_depth_ros.model.weights import EncoderSource

WEIGHTS_PREFIX = "encoder."


def load_encoder(source: EncoderSource) -> Encoder:
    # The paper's fusion layers have no pretrained weights; every process must draw the same.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder: Encoder = class_named(source.backbone.encoder)(source.backbone)
    path = source.file
    try:
        weights = load_file(path)
        if source.trained_file:
            own = {k: v for k, v in weights.items() if k.startswith(WEIGHTS_PREFIX)}
            encoder.load_state_dict({k.removeprefix(WEIGHTS_PREFIX): v for k, v in own.items()})
        else:
            encoder.load_pretrained(weights)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise DepthError(
            f"{path} is damaged, or not the weights of {source.backbone_name}. Replace it, or "
            "delete it and run `lifelong-depth prepare`."
        ) from error
    return encoder.eval()


def load_head(backbone: Backbone, weights: Tensors | None = None) -> Head:
    head: Head = class_named(backbone.head)(backbone)
    if weights is not None:
        head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return head.eval()


def weights_of(module: nn.Module) -> Tensors:
    return {
        name: value.detach().cpu().numpy().copy() for name, value in module.state_dict().items()
    }
