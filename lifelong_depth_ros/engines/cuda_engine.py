"""The GPU engine: half precision, replayed CUDA graphs, pinned transfers."""

import copy
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from lifelong_depth_ros.arrays import Array, Tensors
from lifelong_depth_ros.engines.reference import TOLERANCES, Reference
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.model.metres import Maps
from lifelong_depth_ros.model.weights import EncoderSource

# A capture would record what another engine does meanwhile, if torch gave both one stream.
_GPU = threading.RLock()


class CudaEngine:
    def __init__(self, reference: Reference, device: str, precision: str) -> None:
        self.name = f"CUDA graphs, {precision} precision"
        self.disagreement = 0.0
        self._stream = torch.cuda.Stream(device)
        self._loaded: Tensors | None = None
        self._loaded_rays: Array | None = None
        dtype = torch.float16 if precision == "half" else torch.float32
        with torch.cuda.stream(self._stream), torch.no_grad():
            self._encoder = copy.deepcopy(reference.encoder).to(device, dtype)
            self._head = copy.deepcopy(reference.head).to(device)
            self._rays = torch.tensor(reference.rays[None], device=device)
            self._image = torch.tensor(reference.image[None]).pin_memory()
            self._embedding = torch.empty(reference.embedding_length).pin_memory()
            self._features = reference.features.to(device, dtype)
            with torch.autocast("cuda", dtype, dtype == torch.float16):
                shape = torch.cat(self._head(self._features, self._rays)).shape
            self._maps = torch.empty(shape).pin_memory()

            def encode() -> None:
                features, embedding = self._encoder(self._image.to(device, non_blocking=True))
                self._features.copy_(features)
                self._embedding.copy_(embedding[0].float(), non_blocking=True)

            def decode(wanted: tuple[int, ...]) -> None:
                # Uncached casts, so that a replay reads the weights of the head then loaded.
                with torch.autocast("cuda", dtype, dtype == torch.float16, cache_enabled=False):
                    maps = self._head(self._features, self._rays, with_sigma=1 in wanted)
                for index in wanted:
                    self._maps[index].copy_(maps[index][0].contiguous(), non_blocking=True)

            self._encode = self._capture(encode)
            self._decode = {
                True: self._capture(lambda: decode((0, 1, 2))),
                False: self._capture(lambda: decode((0, 2))),
            }

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        for _ in range(3):
            work()
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which collects garbage first and would hold up frames for long.
        with _GPU:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        with _GPU, torch.cuda.stream(self._stream):
            graph.replay()
            self._stream.synchronize()

    def encode(self, image: Array) -> Array:
        self._image.numpy()[0] = image
        self._replay(self._encode)
        return self._embedding.numpy().copy()

    def features(self) -> Tensor:
        features = self._features.clone()
        torch.cuda.current_stream(features.device).synchronize()
        return features

    def decode(self, head: Tensors, rays: Array, with_sigma: bool) -> Maps:
        with _GPU, torch.cuda.stream(self._stream):
            if head is not self._loaded:
                self._head.load_state_dict({k: torch.tensor(v) for k, v in head.items()})
            if rays is not self._loaded_rays:
                self._rays.copy_(torch.tensor(rays[None]))
        self._loaded, self._loaded_rays = head, rays
        self._replay(self._decode[with_sigma])
        log_depth, log_sigma, validity = self._maps.numpy().copy()
        return Maps(log_depth, log_sigma if with_sigma else None, validity)


def open_cuda_engine(
    source: EncoderSource, size: tuple[int, int], device: str, lowest: str
) -> CudaEngine:
    reference = Reference(source, size)
    for precision in ("full",) if lowest == "full" else ("half", "full"):
        engine = CudaEngine(reference, device, precision)
        engine.disagreement = reference.disagreement(engine)
        # cuDNN's full precision rounds to TF32, so both are held to the half tolerance.
        if engine.disagreement <= TOLERANCES["half"]:
            return engine
    raise DepthError(
        "The GPU's results disagree with the CPU's. Check the driver, or set device to cpu."
    )
