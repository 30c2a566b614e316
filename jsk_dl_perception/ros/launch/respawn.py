"""Starts a node again when its process has ended.

launch's own `respawn` would do so for ever, also for a node whose settings are wrong.
"""

import time
from typing import Any

from launch.actions import ExecuteProcess, TimerAction
from launch.logging import get_logger

from jsk_dl_perception.errors import InputError, exit_status
from jsk_dl_perception.ros.launch.environment import PACKAGE

# The delay doubles with each end in a row. A node that has run for `_STABLE_SECONDS` starts a new row.
_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 4.0
_STABLE_SECONDS = 30.0
# Each process that is killed may leave its DDS segment in /dev/shm, so those need a limit too.
_MAX_ENDS = 10
_MAX_FAILURES = 3


class Respawn:
    """The `on_exit` of the node with this name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._started_at = time.monotonic()
        self._statuses: list[int] = []

    def __call__(self, event: Any, context: Any) -> TimerAction | None:
        """Return the action that starts the node again, if it should be. A shutdown cancels it."""
        if context.is_shutdown:
            return None
        if time.monotonic() - self._started_at >= _STABLE_SECONDS:
            self._statuses.clear()
        self._statuses.append(event.returncode)
        if reason := self._reason_to_give_up():
            get_logger(PACKAGE).error(f"{self._name} is not started again: {reason}")
            return None
        delay = min(_FIRST_DELAY_SECONDS * 2 ** (len(self._statuses) - 1), _MAX_DELAY_SECONDS)
        self._started_at = time.monotonic() + delay
        get_logger(PACKAGE).warning(f"{self._name} has ended; it is started again in {delay:g} s")
        # The very command that ran. A new `Node` would lack what an including file's group has set.
        process = ExecuteProcess(
            cmd=event.cmd, cwd=event.cwd, env=event.env, prefix="", name=self._name, output="screen", on_exit=self
        )
        return TimerAction(period=delay, actions=[process])

    def _reason_to_give_up(self) -> str | None:
        statuses = self._statuses
        if statuses[-1] == exit_status(InputError()):
            return "a parameter or the model is wrong, as its log says"
        # A signal gives a negative status.
        if sum(status > 0 for status in statuses) >= _MAX_FAILURES or len(statuses) >= _MAX_ENDS:
            return f"it has ended {len(statuses)} times in a row, each within {_STABLE_SECONDS:g} s"
        return None
