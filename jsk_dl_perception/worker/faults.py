"""Count the worker's faults by task, and block a task that keeps bringing it down, with exponential back-off.

A task is a description such as `testing cudnn-fp16` or `running model.onnx on cuda-fp32`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

#: Failures that are further apart than this are not counted together.
FORGET_SECONDS = 600.0
_FAULTS_TO_BLOCK = 3
_FIRST_WAIT_SECONDS = 15.0
_MAX_WAIT_SECONDS = 3600.0
# More doublings than any wait needs, and too few to overflow.
_MAX_DOUBLINGS = 20


class Block(NamedTuple):
    """Until when, on the monotonic clock, a task must not be tried, and why."""

    until: float
    reason: str


#: The blocked tasks.
Blocklist = dict[str, Block]


def back_off(failures: int) -> float:
    """Return the seconds to wait after this many failures in a row."""
    return float(min(_FIRST_WAIT_SECONDS * 2 ** min(failures - 1, _MAX_DOUBLINGS), _MAX_WAIT_SECONDS))


@dataclass
class _FaultHistory:
    count: int = 0
    blocked_until: float = -math.inf
    reason: str = ""


class FaultCounter:
    """Blocks a task at its third fault, and for twice as long at each one after that."""

    def __init__(self) -> None:
        self._histories: dict[str, _FaultHistory] = {}

    def record(self, task: str, reason: str, now: float, *, block_at_once: bool = False) -> None:
        """Count a fault. `block_at_once` is for one that takes too long to be worth seeing three times."""
        self._histories = {
            name: history for name, history in self._histories.items() if now < history.blocked_until + FORGET_SECONDS
        }
        history = self._histories.setdefault(task, _FaultHistory())
        history.count += 1
        if block_at_once:
            history.count = max(history.count, _FAULTS_TO_BLOCK)
            history.reason = reason
        else:
            history.reason = f"{history.count} faults, and in the last {reason}"
        times_blocked = history.count - _FAULTS_TO_BLOCK + 1
        history.blocked_until = now + back_off(times_blocked) if times_blocked > 0 else now

    def blocklist(self, now: float) -> Blocklist:
        """Return the tasks that are blocked now."""
        return {
            task: Block(history.blocked_until, history.reason)
            for task, history in self._histories.items()
            if now < history.blocked_until
        }
