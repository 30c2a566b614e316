"""The service `~/detect_once`, which answers once the result of a frame taken after the call is published."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.task import Future
from std_srvs.srv import Trigger

from jsk_dl_perception.ros.outputs import Outcome

_TIMEOUT_SECONDS = 10.0
# A stamp more than so many nanoseconds before a call is from another clock, and only the frame's arrival counts.
_MAX_CAMERA_LATENCY = 5 * 10**9


@dataclass(eq=False)
class _Call:
    #: When it came: on the node's clock in nanoseconds, and on the steady clock.
    stamp: int
    received_at: float = field(default_factory=time.monotonic)
    #: When the frame that will answer it arrived, or None until one has.
    frame_received_at: float | None = None
    outcome: Outcome | None = None
    done: Future = field(default_factory=Future)

    @property
    def needs_frame(self) -> bool:
        return self.frame_received_at is None and self.outcome is None


class DetectOnceService:
    """Keeps the calls that wait for a frame. Frames are known by when they arrived, on the steady clock.

    `on_call` runs for each call, and returns why it cannot be served, or None.
    """

    def __init__(self, node: Node, on_call: Callable[[], str | None]) -> None:
        self._clock = node.get_clock()
        self._on_call = on_call
        self._lock = threading.Lock()
        self._calls: list[_Call] = []
        # rclpy's futures are not safe to finish from another thread.
        self._has_outcome = node.create_guard_condition(self._finish_calls)
        node.create_service(Trigger, "~/detect_once", self._serve, callback_group=ReentrantCallbackGroup())

    @property
    def has_calls(self) -> bool:
        """Whether any call is waiting."""
        return bool(self._calls)

    def offer_frame(self, stamp: int, received_at: float) -> bool:
        """Let a new frame serve the calls that came before it was taken. Return whether there are any."""
        with self._lock:
            served = [
                call for call in self._calls if call.needs_frame and not 0 < call.stamp - stamp <= _MAX_CAMERA_LATENCY
            ]
            for call in served:
                call.frame_received_at = received_at
        return bool(served)

    def report(self, received_at: float, outcome: Outcome | None) -> None:
        """Answer the calls that this frame or an earlier one served. Without an outcome they wait for another."""
        with self._lock:
            for call in self._calls:
                if call.frame_received_at is not None and call.frame_received_at <= received_at and not call.outcome:
                    call.outcome = outcome
                    call.frame_received_at = None
                    self._has_outcome.trigger()

    def fail(self, reason: str, only_overdue: bool = False) -> None:
        """Answer the calls with a failure."""
        latest = time.monotonic() - _TIMEOUT_SECONDS * only_overdue
        with self._lock:
            for call in self._calls:
                if call.received_at <= latest and not call.outcome:
                    call.outcome = Outcome(False, reason)
                    self._has_outcome.trigger()

    def fail_overdue(self, cause: str | None) -> None:
        """Answer the calls that have waited too long."""
        self.fail(f"no result within {_TIMEOUT_SECONDS:g} s{f': {cause}' if cause else ''}", only_overdue=True)

    async def _serve(self, _: object, response: Any) -> Any:
        call = _Call(self._clock.now().nanoseconds)
        with self._lock:
            self._calls.append(call)
        if refusal := self._on_call():
            self.fail(refusal)
        await call.done
        assert call.outcome
        response.success, response.message = call.outcome
        return response

    def _finish_calls(self) -> None:
        with self._lock:
            finished = [call for call in self._calls if call.outcome]
            self._calls = [call for call in self._calls if not call.outcome]
        for call in finished:
            call.done.set_result(None)
