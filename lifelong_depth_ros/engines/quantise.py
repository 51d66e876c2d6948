"""8-bit weights and activations for a transformer's linear layers."""

from typing import Any

import numpy as np
from torch import nn

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.engines.ranges import RANGES_PREFIX
from lifelong_depth_ros.engines.runtime import ops
from lifelong_depth_ros.model.base import Encoder


def quantise(graph: Any, encoder: Encoder, ranges: Tensors, weight_limit: int) -> None:
    """Rewrites the OpenVINO `graph` of `encoder` in place."""
    nodes = {node.get_friendly_name(): node for node in graph.get_ops()}
    for name, layer in encoder.named_modules():
        if isinstance(layer, nn.Linear):
            product = nodes["/{}/{}/MatMul".format(*name.rsplit(".", 1))]
            biased = next(iter(product.output(0).get_target_inputs())).get_node()
            low, high = ranges[RANGES_PREFIX + name].astype(np.float32)
            quantised = _linear(product.input_value(0), layer, low, high, weight_limit)
            biased.output(0).replace(quantised.output(0))


def _linear(inputs: Any, layer: nn.Linear, low: Array, high: Array, weight_limit: int) -> Any:
    """A few channels are far larger than the rest, so half of that spread moves to the weights."""
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    after_gelu = low.min() > -0.2
    centre = np.zeros_like(low) if after_gelu else (low + high) / 2
    reach = np.maximum(high - centre, centre - low)
    reach = np.maximum(reach, np.median(reach))
    spread = np.sqrt(reach / (np.sqrt(np.mean(weight**2, 0)) + 1e-6))
    spread *= (reach / spread).max()
    bottom = ((low - centre) / spread).min() if after_gelu else -1.0
    step = (1 - bottom) / 255
    zero = np.ceil(-bottom / step)

    def constant(value: Any, *shape: int) -> Any:
        return ops.constant(np.asarray(value, np.float32).reshape(shape))

    inputs = ops.multiply(inputs, constant(1 / spread, 1, 1, -1))
    if not after_gelu:
        inputs = ops.add(inputs, constant(-centre / spread, 1, 1, -1))
    limits = constant(-zero * step), constant((255 - zero) * step)
    inputs = ops.fake_quantize(inputs, *limits, *limits, 256)
    weight_step = np.abs(weight * spread).max(1, keepdims=True) / weight_limit + 1e-12
    codes = ops.constant(np.rint(weight * spread / weight_step).astype(np.int8))
    weights = ops.multiply(ops.convert(codes, "f32"), constant(weight_step, -1, 1))
    product = ops.matmul(inputs, weights, False, True)
    return ops.add(product, constant(bias + weight @ centre, 1, 1, -1))
