"""The life of a node's process: ROS's start and end, signals, logging and the exit status."""

import logging
import signal
from collections.abc import Callable
from typing import Any

from ..errors import DetectorError, exit_status

_PACKAGE = __name__.partition(".")[0]
# Python handles a signal only between waits.
WAIT_SECONDS = 0.25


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
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        # On Ctrl-C the terminal and launch may each send one, and the second must not interrupt the clean-up.
        if not stopping:
            stopping = True
            raise KeyboardInterrupt

    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        import rclpy

        # rclpy's own handlers would shut ROS down under the threads that still publish.
        rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
        try:
            return body()
        except DetectorError as error:
            rclpy.logging.get_logger(name).error(str(error))
            return exit_status(error)
        finally:
            rclpy.try_shutdown()
    except BaseException:
        # An interrupt inside a C++ binding comes out as some other error.
        if stopping:
            return 0
        raise
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
