"""The test's own ROS node, and detector nodes as real processes of the built package."""

import copy
import os
import secrets
import signal
import subprocess
import time
from array import array
from contextlib import suppress
from unittest.mock import patch

import psutil
import rclpy
from ament_index_python.packages import get_package_prefix
from rcl_interfaces.srv import ListParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from jsk_dl_perception.ros.launch.actions import node_environment
from support.cameras import in_encoding, message_fields

PACKAGE = "jsk_dl_perception"


def header(number, frame_id="camera"):
    stamped = Header(frame_id=frame_id)
    stamped.stamp.sec = number
    return stamped


def header_at(seconds, frame_id="camera"):
    stamped = Header(frame_id=frame_id)
    stamped.stamp.sec, stamped.stamp.nanosec = divmod(round(seconds * 1e9), 10**9)
    return stamped


def image_at(pixels, seconds, frame_id="camera"):
    message = image(pixels)
    message.header = header_at(seconds, frame_id)
    return message


def image(pixels, number=0, **changes):
    height, width, depth = pixels.shape
    fields = {"height": height, "width": width, "step": width * depth, "encoding": "bgr8", **changes}
    return Image(header=header(number), data=array("B", pixels.tobytes()), **fields)


def encoded(pixels, encoding, number=0, **layout):
    fields = message_fields(in_encoding(pixels, encoding), encoding, **layout)
    return Image(header=header(number), **{**fields, "data": array("B", fields["data"])})


def compressed(data, form="jpeg", number=0):
    return CompressedImage(header=header(number), format=form, data=array("B", bytes(data)))


def boxes(message):
    spans = [
        (d.bbox.center.position.x, d.bbox.center.position.y, d.bbox.size_x, d.bbox.size_y) for d in message.detections
    ]
    return [[x - width / 2, y - height / 2, x + width / 2, y + height / 2] for x, y, width, height in spans]


def labels(message):
    return [detection.results[0].hypothesis.class_id for detection in message.detections]


def ids(message):
    return [detection.id for detection in message.detections]


class Started:
    """A process, with its output in a file."""

    def __init__(self, command, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text()

    def stop(self, number=signal.SIGINT):
        children = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        self.process.send_signal(number)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()


class Peer(Node):
    """In a namespace of its own, so that no test hears another."""

    def __init__(self, folder=None, namespace=None):
        context = rclpy.Context()
        # The DDS profile that the manual gives a camera. Without it a depth image may come 3 s after its colour one.
        with patch.dict(os.environ, node_environment(os.environ)):
            rclpy.init(context=context, signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
            super().__init__("peer", namespace=namespace or f"test_{secrets.token_hex(4)}", context=context)
        self._spinner = SingleThreadedExecutor(context=context)
        self._spinner.add_node(self)
        self._folder = folder
        self.started = []

    def start(self, *command):
        self.started.append(Started(command, self._folder / f"{len(self.started)}.log"))
        return self.started[-1]

    def run(self, executable="detector", namespace=None, **parameters):
        return self.start(*self.command(executable, namespace, **parameters))

    def command(self, executable="detector", namespace=None, **parameters):
        path = os.path.join(get_package_prefix(PACKAGE), "lib", PACKAGE, executable)
        values = [
            word for name, value in {"device": "cpu", **parameters}.items() for word in ("-p", f"{name}:={value}")
        ]
        return [path, "--ros-args", "-r", f"__ns:={namespace or self.get_namespace()}", *values]

    def launch(self, file, **arguments):
        arguments = {"namespace": self.get_namespace(), **arguments}
        values = (f"{name}:={value}" for name, value in arguments.items() if value is not None)
        return self.start("ros2", "launch", PACKAGE, file, *values)

    def listen(self, kind, topic, qos=100):
        """The list that the topic's messages are appended to."""
        messages = []
        self.create_subscription(kind, topic, messages.append, qos)
        return messages

    def spin(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._spinner.spin_once(left)

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "\n".join(["timed out", *(each.output for each in self.started)])
            self._spinner.spin_once(0.02)
        return value

    def connect(self, camera, results, message):
        """Publish until there is an answer, which shows that discovery is complete both ways, and forget it."""
        results.clear()
        self.until(lambda: camera.publish(message) or self.spin(0.3) or results)
        self._await_backlog(camera, results, message)
        while results:
            results.clear()
            self.spin(0.6)

    def _await_backlog(self, camera, results, message):
        """Results come in order, so none follows the last frame's. Silence would not show that of a slow model."""
        last = copy.copy(message)
        # A best-effort camera may lose it.
        for seconds in (2, 8, 50):
            last.header = header(0, secrets.token_hex(4))
            deadline = time.monotonic() + seconds
            camera.publish(last)
            while time.monotonic() < deadline:
                self._spinner.spin_once(0.02)
                if results[-1].header == last.header:
                    return
        raise AssertionError("\n".join(["the last frame got no result", *(each.output for each in self.started)]))

    def call(self, kind, name, **fields):
        future = self.begin_call(kind, name, **fields)
        self.until(future.done)
        return future.result()

    def begin_call(self, kind, name, **fields):
        client = self.create_client(kind, name)
        self.until(client.service_is_ready)
        self._await_way_back(name.rpartition("/")[0])
        return client.call_async(kind.Request(**fields))

    def _await_way_back(self, node):
        """Fast DDS drops a response if the server has not yet discovered its client (ros2/ros2 issue 1253).

        Clients are announced in order, so an answer to a later one, whose request is safe to repeat, ends that risk.
        """
        probe = self.create_client(ListParameters, f"{node}/list_parameters")
        asked = []

        def answered():
            asked.append(probe.call_async(ListParameters.Request()))
            self._spinner.spin_until_future_complete(asked[-1], 0.2)
            return any(future.done() for future in asked)

        self.until(probe.service_is_ready)
        self.until(answered)

    def close(self):
        for started in self.started:
            started.stop()
        context = self.context
        self.destroy_node()
        rclpy.shutdown(context=context)
