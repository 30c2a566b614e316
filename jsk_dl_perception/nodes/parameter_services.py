"""Parameter services whose answer may take long, while the executor goes on with frames and other services."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future as Outcome
from typing import Any, TypeVar

from rcl_interfaces.msg import SetParametersResult
from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.task import Future

_Result = TypeVar("_Result")
# Each of these may fit only with the others' new values, as in a file for `ros2 param load`.
_OF_THE_MODEL = ("model", "label_names", "classes")


class ParameterServices:
    """Takes over the two services that set parameters. `change` is given one request at a time."""

    def __init__(self, node: Node, change: Callable[[list[Parameter]], Awaitable[SetParametersResult]]) -> None:
        self._change, self._resumed = change, Future()
        # rclpy's futures are not safe to finish from another thread.
        self._finished = node.create_guard_condition(lambda: self._resumed.set_result(None))
        callbacks = {SetParameters: self._set, SetParametersAtomically: self._set_atomically}
        group = MutuallyExclusiveCallbackGroup()
        for service in node.services:
            if service.srv_type in callbacks:
                service.callback, service.callback_group = callbacks[service.srv_type], group
                group.add_entity(service)

    async def in_background(self, work: Callable[[], _Result]) -> _Result:
        """What `work` gives or raises on another thread. It is for `change`."""
        outcome: Outcome[_Result] = Outcome()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            self._finished.trigger()

        self._resumed = Future()
        # Not a pool, whose thread would hold up the exit until a download had ended.
        threading.Thread(target=run, name="load", daemon=True).start()
        await self._resumed
        return outcome.result()

    async def _set_atomically(self, request: Any, response: Any) -> Any:
        response.result = await self._change([Parameter.from_parameter_msg(each) for each in request.parameters])
        return response

    async def _set(self, request: Any, response: Any) -> Any:
        changes = [Parameter.from_parameter_msg(each) for each in request.parameters]
        together = [change for change in changes if change.name in _OF_THE_MODEL]
        shared = await self._change(together) if together else None
        for change in changes:
            response.results.append(shared if change.name in _OF_THE_MODEL else await self._change([change]))
        return response
