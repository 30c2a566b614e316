"""The life of a node's process: ROS's start and end, signals, logging and the exit status."""

import logging
from collections.abc import Callable
from typing import Any

from jsk_dl_perception.errors import DetectorError, exit_status
from jsk_dl_perception.signals import defer_stop, run_until_stopped

#: The timeout of one spin. Python handles a signal only between spins, and each costs an idle node milliseconds.
SPIN_SECONDS = 0.5
_PACKAGE = __name__.partition(".")[0]


def run_with_ros(node_name: str, body: Callable[[], int]) -> int:
    """Start ROS, run `body` and return its exit status.

    A DetectorError is logged and gives its own status. SIGINT and SIGTERM end `body` with status 0.
    """
    return run_until_stopped(lambda: _run(node_name, body), 0)


def _run(node_name: str, body: Callable[[], int]) -> int:
    with defer_stop():
        import rclpy

    try:
        # rclpy's own handlers would shut ROS down under the threads that still publish.
        with defer_stop():
            rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
        return body()
    except DetectorError as error:
        rclpy.logging.get_logger(node_name).error(str(error))
        return exit_status(error)
    finally:
        with defer_stop():
            rclpy.try_shutdown()


def forward_logging(node: Any) -> None:
    """Send the package's Python log to the node's ROS log."""
    logger = logging.getLogger(_PACKAGE)
    logger.addHandler(_RosLogHandler(node.get_logger()))
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _RosLogHandler(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties a severity to each calling line, so these cannot be one call.
        if record.levelno >= logging.WARNING:
            self._logger.warning(record.getMessage())
        else:
            self._logger.info(record.getMessage())
