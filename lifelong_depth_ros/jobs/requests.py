"""The learner's state: what is being recorded, and the one request to learn that is under way."""

import math
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from lifelong_depth_ros.errors import DepthError, explain
from lifelong_depth_ros.jobs.job_handle import JobHandle
from lifelong_depth_ros.learning.holdout import MIN_SAMPLES
from lifelong_depth_ros.metrics import or_nan
from lifelong_depth_ros.sensors.frames import Labelled
from lifelong_depth_ros.settings import LearnSettings, RecordSettings
from lifelong_depth_ros.store.models import Store
from lifelong_depth_ros.store.recorder import Recorder
from lifelong_depth_ros.store.samples import SampleFolders, sample_files

NO_PAIRS_S, GIVE_UP_S = 3.0, 10.0


class Ending(IntEnum):
    """As in LearnResult.msg."""

    LEARNED = 1
    REFUSED = 2
    FAILED = 3
    CANCELLED = 4


@dataclass(frozen=True)
class Result:
    ending: Ending
    job_id: str
    name: str
    message: str
    version: int = 0
    delta1: float = math.nan


@dataclass
class Request:
    name: str
    values: dict[str, Any]
    version_before: int
    job_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    since_s: float = field(default_factory=time.monotonic)
    samples: int = 0
    job: JobHandle | None = None  # None while it is still recording


class Requests:
    def __init__(
        self, store: Store, why_no_pairs: Callable[[], str], on_result: Callable[[Result], None]
    ) -> None:
        self.request: Request | None = None
        self.recording = ""
        self._store, self._why_no_pairs, self._on_result = store, why_no_pairs, on_result
        self._recorder: Recorder | None = None
        self._fault = ""
        self._paired_s = 0.0

    @property
    def samples(self) -> int:
        if self.request and self.request.job:
            return self.request.samples
        return 0 if self._recorder is None else len(self._recorder)

    @property
    def starving(self) -> str:
        """Why a recording gets no samples at all."""
        stalled = self.recording and time.monotonic() - self._paired_s > NO_PAIRS_S
        return self._why_no_pairs() if stalled else self._fault

    @property
    def note(self) -> str:
        return self.starving or ("" if self._recorder is None else self._recorder.note)

    def progress(self) -> tuple[str, float, float]:
        """The phase, the share of the job that is done, and the seconds left."""
        if self.request is None or self.request.job is None:
            return "recording" if self.recording else "idle", 0.0, math.nan
        job, spent_s = self.request.job, time.monotonic() - self.request.since_s
        left_s = spent_s * (1 / job.progress - 1) if job.progress > 0.1 else math.nan
        return job.phase, job.progress, left_s

    def record(self, name: str, values: Mapping[str, Any]) -> str:
        """An empty name stops recording."""
        request = self.request
        if request and (request.job is None or request.name == name):
            raise self._busy(request)
        if name:
            self._start_recording(name, values)
            return f"Recording {name!r}; {self.samples} samples so far."
        name, count = self.recording, 0 if self._recorder is None else len(self._recorder)
        self._stop_recording()
        return f"Stopped; {name!r} has {count} samples to learn from." if name else "Not recording."

    def _start_recording(self, name: str, values: Mapping[str, Any]) -> None:
        folder = SampleFolders(self._store, name).recorded
        self._recorder = Recorder(self._store, folder, RecordSettings.pick(values))
        self.recording, self._fault, self._paired_s = name, "", time.monotonic()

    def _stop_recording(self) -> None:
        self.recording, self._recorder, self._fault = "", None, ""

    def offer(self, labelled: Labelled) -> None:
        if self._recorder is not None:
            self._paired_s = time.monotonic()
            try:
                self._recorder.offer(labelled)
                self._fault = ""
            except (DepthError, OSError) as error:
                self._fault = explain(error)

    def _busy(self, request: Request) -> DepthError:
        return DepthError(
            f"Job {request.job_id} for {request.name!r} is under way ({self.progress()[0]}). Ask "
            "again when ~/status shows idle."
        )

    def learn(self, name: str, values: dict[str, Any]) -> str:
        if self.request is not None:
            raise self._busy(self.request)
        self._store.backbone(LearnSettings.pick(values).backbone)
        count = len(sample_files(SampleFolders(self._store, name).recorded))
        request = Request(name, values, self._store.manifest().version)
        if count >= min(values["min_samples"], values["max_samples"]):
            self._launch(request, count)
            message = f"Learning {name!r} from {count} samples."
        elif self.recording not in ("", name):
            raise DepthError(
                f"{name!r} has {count} samples, and {self.recording!r} is being recorded. "
                "Stop that first."
            )
        else:
            self._start_recording(name, values)
            message = (
                f"{name!r} has {count} samples. Recording until it has "
                f"{values['min_samples']}, for at "
                f"most {values['record_timeout_s']:.0f} s, then learning. Drive the robot around."
            )
        self.request = request
        return message

    def _launch(self, request: Request, samples: int) -> None:
        if self.recording == request.name:
            self._stop_recording()
        request.samples, request.since_s = samples, time.monotonic()
        request.job = JobHandle({**request.values, "name": request.name})

    def poll(self) -> None:
        request, now = self.request, time.monotonic()
        if request is None:
            return
        if request.job is None:
            timed_out = now - request.since_s > request.values["record_timeout_s"]
            over = timed_out or now - self._paired_s > GIVE_UP_S
            if self.samples >= (MIN_SAMPLES if over else request.values["min_samples"]):
                self._launch(request, self.samples)
            elif over:
                self._finish(
                    Ending.FAILED,
                    f"Only {self.samples} samples were recorded; {MIN_SAMPLES} are needed. "
                    f"{self.note}".strip(),
                )
        elif request.job.poll():
            self._finish(Ending.FAILED, request.job.error)

    def cancel(self) -> None:
        if self.request is not None:
            self._finish(Ending.CANCELLED, "Cancelled. The samples are kept.")

    def stop(self) -> None:
        self.cancel()
        self._stop_recording()

    def _finish(self, ending: Ending, message: str) -> None:
        request, self.request = self.request, None
        assert request is not None
        version, delta1 = 0, None
        if request.job is None:
            self._stop_recording()
        else:
            request.job.stop()
            if outcome := request.job.outcome:
                ending = Ending.LEARNED if outcome.accepted else Ending.REFUSED
                message, version, delta1 = (
                    outcome.message,
                    outcome.version,
                    outcome.scores.get("delta1"),
                )
            else:
                ending, message, version = self._late_ending(request, ending, message)
        self._on_result(
            Result(ending, request.job_id, request.name, message, version, or_nan(delta1))
        )

    def _late_ending(
        self, request: Request, ending: Ending, message: str
    ) -> tuple[Ending, str, int]:
        """A job that is stopped at the last moment may already have activated its model."""
        try:
            record = self._store.environments().get(request.name)
        except (DepthError, OSError):
            record = None
        if record is not None and record.version > request.version_before:
            return (
                Ending.LEARNED,
                "The model was already active when the job was stopped.",
                record.version,
            )
        return ending, message, 0
