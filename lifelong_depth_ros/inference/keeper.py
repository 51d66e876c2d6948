"""An estimator for a long-running node: it follows the store, and outlives every fault."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path

from lifelong_depth_ros.errors import explain
from lifelong_depth_ros.inference.estimator import Estimate, Estimator
from lifelong_depth_ros.model.metres import Buffers
from lifelong_depth_ros.sensors.frames import Frame
from lifelong_depth_ros.settings import AUTO

WATCH_S, RETRY_S = 0.25, 5.0


class Keeper:
    def __init__(self, store: Path, options: Mapping[str, str]) -> None:
        self.problem = ""  # with the store; the models from before it stay in use
        self._store, self._options = store, options
        self._estimator: Estimator | None = None
        self._failure = ("", "", 0.0)  # environment, cause, and when to try again
        self._wanted = threading.Event()
        self._tried = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def engine(self) -> str:
        estimator = self._estimator
        return ", ".join(estimator.engine_names) if estimator else ""

    def start(self) -> None:
        self._wanted.set()

    def release(self) -> None:
        self._wanted.clear()
        self._tried.clear()
        self._estimator = None

    def _watch(self) -> None:
        while self._wanted.wait():
            try:
                estimator = self._estimator
                if estimator is None:
                    self._estimator = Estimator(self._store, **self._options)
                elif estimator.refresh():
                    self._failure = ("", "", 0.0)
                self.problem = ""
            except Exception as error:
                self.problem = explain(error)
            self._tried.set()
            time.sleep(4 * WATCH_S if self.problem else WATCH_S)

    def estimate(
        self,
        frame: Frame,
        environment: str = AUTO,
        uncertainty: bool = True,
        out: Buffers | None = None,
    ) -> Estimate:
        """Any fault gives unknown depth and its cause."""
        self._tried.wait()
        estimator, (failed, cause, retry_at) = self._estimator, self._failure
        if estimator is None:
            return Estimate.unknown(frame.camera.size, self.problem)
        if failed != environment or time.monotonic() >= retry_at:
            try:
                estimator.environment = environment
                return estimator.estimate(frame.image, frame.camera, uncertainty, out)
            except Exception as error:  # a download or a build is too slow to retry at every frame
                cause = explain(error)
                self._failure = environment, cause, time.monotonic() + RETRY_S
        return Estimate.unknown(frame.camera.size, cause)
