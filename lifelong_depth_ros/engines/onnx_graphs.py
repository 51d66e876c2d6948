"""Exporting the networks as ONNX."""

import io
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def to_onnx(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], with_weights: bool = True
) -> bytes:
    """Without weights, the graph takes them as further inputs, under their own names."""
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The tracing exporter is the one that every supported torch has.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=17,
            export_params=with_weights,
            do_constant_folding=with_weights,
            dynamo=False,
        )
    return file.getvalue()
