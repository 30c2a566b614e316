"""The life of a node's process: ROS's start and end, signals, logging and the exit status."""

import logging
import time
from collections.abc import Callable
from typing import Any

from jsk_dl_perception.errors import DetectorError, exit_status
from jsk_dl_perception.signals import defer_stop, run_until_stopped

# Errors for the log, which frames may bring many times a second.

_REPEAT_SECONDS = 5.0


def reason_of(error: Exception) -> str:
    """The package's own errors explain themselves. Any other needs its type."""
    return str(error) if isinstance(error, DetectorError) else f"{type(error).__name__}: {error}"


class ThrottledLogger:
    """Each kind of failure is throttled apart, so that a frequent one cannot hide another."""

    def __init__(self, logger: Any, opening: str) -> None:
        self._logger = logger
        self._opening = opening
        self._logged: dict[str, float] = {}

    def add(self, reason: str) -> None:
        """Log it, unless the like of it has just been."""
        kind = "".join(filter(str.isalpha, reason))
        now = time.monotonic()
        self._logged = {other: at for other, at in self._logged.items() if now - at < _REPEAT_SECONDS}
        if kind not in self._logged:
            self._logged[kind] = now
            self._logger.error(f"{self._opening}: {reason}")


_PACKAGE = __name__.partition(".")[0]
# Python handles a signal only between waits, and each wait costs an idle node milliseconds.
WAIT_SECONDS = 0.5


class _ToRos(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties a severity to each calling line, so these cannot be one call.
        if record.levelno >= logging.WARNING:
            self._logger.warning(record.getMessage())
        else:
            self._logger.info(record.getMessage())


def forward_logging(node: Any) -> None:
    """Send the package's log to the node's."""
    logger = logging.getLogger(_PACKAGE)
    logger.addHandler(_ToRos(node.get_logger()))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def run(name: str, body: Callable[[], int]) -> int:
    """Run `body` with ROS started. SIGINT and SIGTERM end it with status 0."""
    return run_until_stopped(lambda: _with_ros(name, body), 0)


def _with_ros(name: str, body: Callable[[], int]) -> int:
    with defer_stop():
        import rclpy

    try:
        # rclpy's own handlers would shut ROS down under the threads that still publish.
        with defer_stop():
            rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
        return body()
    except DetectorError as error:
        rclpy.logging.get_logger(name).error(str(error))
        return exit_status(error)
    finally:
        with defer_stop():
            rclpy.try_shutdown()
