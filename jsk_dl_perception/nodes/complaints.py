"""Errors for the log, which frames may bring many times a second."""

import time
from typing import Any

from ..errors import DetectorError

_REPEAT_SECONDS = 5.0


def reason_of(error: Exception) -> str:
    """The package's own errors explain themselves. Any other needs its type."""
    return str(error) if isinstance(error, DetectorError) else f"{type(error).__name__}: {error}"


class Complaints:
    """Each kind of failure is throttled apart, so that a frequent one cannot hide another."""

    def __init__(self, logger: Any, opening: str) -> None:
        self._logger, self._opening = logger, opening
        self._logged: dict[str, float] = {}

    def add(self, reason: str) -> None:
        """Log it, unless the like of it has just been."""
        kind, now = "".join(filter(str.isalpha, reason)), time.monotonic()
        self._logged = {other: at for other, at in self._logged.items() if now - at < _REPEAT_SECONDS}
        if kind not in self._logged:
            self._logged[kind] = now
            self._logger.error(f"{self._opening}: {reason}")
