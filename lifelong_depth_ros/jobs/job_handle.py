"""Starting, following and stopping the learning process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from lifelong_depth_ros.jobs.progress import Outcome


class JobHandle:
    def __init__(self, request: Mapping[str, Any]) -> None:
        self.phase, self.progress = "checking", 0.0
        self.outcome: Outcome | None = None
        self.error = ""
        self._unread = b""
        # The job watches its standard input, and dies when this process does. Its own session
        # would escape the scheduler's priorities, so it only takes its own process group.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "lifelong_depth_ros.jobs.job", json.dumps(request)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self._process.stdout is not None
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def poll(self) -> bool:
        """Takes in the job's reports. True once it has ended."""
        code = self._process.poll()
        *lines, self._unread = (self._unread + (self._output.read() or b"")).split(b"\n")
        for report in (json.loads(line) for line in lines if line.startswith(b"{")):
            self.phase = report.get("phase", self.phase)
            self.progress = max(self.progress, report.get("progress", 0.0))
            self.error = report.get("error", self.error)
            self.outcome = Outcome(**report["outcome"]) if "outcome" in report else self.outcome
        if code is not None and not (self.outcome or self.error):
            cause = "was killed, perhaps for lack of memory" if code < 0 else f"ended with {code}"
            self.error = f"The learning process {cause}. The samples are kept; ask again."
        return code is not None

    def stop(self) -> None:
        """Killing is safe, because the store only ever changes atomically."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.communicate()
