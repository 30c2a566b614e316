"""The life of a node's process: ROS's start and end, signals, logging and the exit status."""

import logging
from collections.abc import Callable
from typing import Any

from ..errors import DetectorError, exit_status
from ..stopping import run_until_stopped, uninterrupted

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
    with uninterrupted():
        import rclpy

    try:
        # rclpy's own handlers would shut ROS down under the threads that still publish.
        with uninterrupted():
            rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
        return body()
    except DetectorError as error:
        rclpy.logging.get_logger(name).error(str(error))
        return exit_status(error)
    finally:
        with uninterrupted():
            rclpy.try_shutdown()
