"""The error that front ends show as one message, without a traceback."""

import logging
import time
import traceback

LOG_AGAIN_S = 30.0
_logged_s: dict[tuple[object, ...], float] = {}  # by the place in the code that raised


class DepthError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def explain(error: BaseException) -> str:
    """One line for a log or a terminal."""
    if isinstance(error, DepthError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{place}. Check the path, its permissions and the free disk space."
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or any(
        words in first_line for words in ("out of memory", "allocate memory")
    ):
        return "Out of memory. Close other programs, lower max_samples or raise gpu_memory_mb."
    return f"Unexpected {type(error).__name__}: {first_line}"


def report(error: BaseException) -> str:
    """Like `explain`, for a program that carries on. A bug's traceback goes to the log."""
    if not isinstance(error, DepthError | OSError):
        place = tuple((at.f_code, line) for at, line in traceback.walk_tb(error.__traceback__))
        now = time.monotonic()
        if now - _logged_s.get(place, -LOG_AGAIN_S) >= LOG_AGAIN_S:
            _logged_s[place] = now
            logging.getLogger(__name__).error(explain(error), exc_info=error)
    return explain(error)
