"""The executor of a detector node, which takes the frequent messages on a thread of its own.

rclpy's executor builds a wait set of all the node's services, timers and events twice for each message. That takes
longer than a GPU takes to detect, and holds the GIL meanwhile.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor, TimeoutException
from rclpy.guard_condition import GuardCondition
from rclpy.impl.implementation_singleton import rclpy_implementation

from jsk_dl_perception.ros.inputs.take import AllocateBytes, MessageTaker, TakenMessage

_NO_TIMEOUT = -1


class LeftAloneGroup(ReentrantCallbackGroup):  # type: ignore[misc]
    """The callback group of a subscription that rclpy's executor must not take from."""

    def can_execute(self, _: object) -> bool:
        """Return False."""
        return False


class Receiver(NamedTuple):
    """Where a subscription's messages are written, and what is then called with each."""

    allocate: AllocateBytes
    on_message: Callable[[TakenMessage], None]


class InputExecutor(SingleThreadedExecutor):  # type: ignore[misc]
    """Runs one callback at a time, whether on the thread that spins or on its own. Only `start` starts that one."""

    def __init__(self, context: Context | None = None) -> None:
        super().__init__(context=context)
        self._callback_lock = threading.Lock()
        # By subscription. It is replaced whole, so the receiving thread sees a change by its identity.
        self._receivers: dict[Any, Receiver] = {}
        self._changed = GuardCondition(None, None, self.context)
        self._closed = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._receive_loop, name="receive", daemon=True)

    def add_input(self, subscription: Any, receiver: Receiver) -> None:
        """Take the messages of a subscription in a `LeftAloneGroup`. Call it from a callback, or before `start`."""
        self._receivers = {**self._receivers, subscription: receiver}
        self._changed.trigger()

    def remove_input(self, subscription: Any) -> None:
        """Undo `add_input`. Its receiver is not called again, and the subscription may be destroyed."""
        self._receivers = {other: each for other, each in self._receivers.items() if other is not subscription}
        self._changed.trigger()

    def start(self) -> None:
        """Start to take messages."""
        self._thread.start()

    def stop(self) -> None:
        """Take no more messages, and wait for the one in hand."""
        self._closed = True
        self._changed.trigger()
        if self._thread.is_alive():
            self._thread.join()

    def spin_once(self, timeout_sec: float | None = None) -> None:
        """Wait for a callback and run it. Raises what it has raised, or one on the other thread."""
        if self._error:
            raise self._error
        try:
            task, _, _ = self.wait_for_ready_callbacks(timeout_sec=timeout_sec)
        except TimeoutException:
            return
        with self._callback_lock:
            task()
        if error := task.exception():
            raise error

    def _receive_loop(self) -> None:
        try:
            taker = MessageTaker()
            while not self._closed:
                self._receive_until_changed(taker)
        except Exception as error:
            self._error = error

    def _receive_until_changed(self, taker: MessageTaker) -> None:
        with ExitStack() as in_use:
            with self._callback_lock:
                receivers = self._receivers
                # rclpy puts off destroying what is in use.
                for subscription in receivers:
                    in_use.enter_context(subscription.handle)
            wait_set = rclpy_implementation.WaitSet(len(receivers), 1, 0, 0, 0, 0, self.context.handle)
            while receivers is self._receivers and not self._closed:
                wait_set.clear_entities()
                wait_set.add_guard_condition(self._changed.handle)
                for subscription in receivers:
                    wait_set.add_subscription(subscription.handle)
                wait_set.wait(_NO_TIMEOUT)
                for index, (subscription, receiver) in enumerate(receivers.items()):
                    if wait_set.is_ready("subscription", index):
                        self._deliver(subscription, taker.take(subscription, receiver.allocate))

    def _deliver(self, subscription: Any, message: TakenMessage | None) -> None:
        with self._callback_lock:
            if message and (receiver := self._receivers.get(subscription)):
                receiver.on_message(message)
