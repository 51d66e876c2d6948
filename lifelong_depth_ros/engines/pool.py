"""Opening each engine once, and closing those that are no longer used."""

import threading
from collections.abc import Collection

from lifelong_depth_ros.engines.base import Engine
from lifelong_depth_ros.engines.devices import resolve_device
from lifelong_depth_ros.model.weights import EncoderSource
from lifelong_depth_ros.settings import ComputeSettings

Size = tuple[int, int]
MAX_ENGINES = 6


class EnginePool:
    """One thread may open engines while another runs frames on those that are open."""

    def __init__(self, compute: ComputeSettings) -> None:
        self.device, self.precision = resolve_device(compute.device), compute.precision
        self._opening = threading.Lock()
        self._engines: dict[tuple[EncoderSource, Size], Engine] = {}  # replaced, never changed

    def get(self, source: EncoderSource, size: Size) -> Engine:
        if (engine := self._engines.get((source, size))) is None:
            with self._opening:
                engine = self._engines.get((source, size)) or self._open(source, size)
                newest = list(self._engines.items())[1 - MAX_ENGINES :]
                self._engines = dict(newest) | {(source, size): engine}
        return engine

    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def keep_only(self, sources: Collection[EncoderSource]) -> None:
        with self._opening:
            self._engines = {key: item for key, item in self._engines.items() if key[0] in sources}

    def _open(self, source: EncoderSource, size: Size) -> Engine:
        # Imported late, because a CPU robot never loads torch and a GPU robot never OpenVINO.
        if self.device == "cpu":
            from lifelong_depth_ros.engines.cpu_engine import CpuEngine

            return CpuEngine(source, size, self.precision)
        from lifelong_depth_ros.engines.cuda_engine import open_cuda_engine

        return open_cuda_engine(source, size, self.device, self.precision)
