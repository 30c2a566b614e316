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
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from jsk_dl_perception.ros.launch.environment import node_environment
from support.cameras import in_encoding, message_fields

PACKAGE = "jsk_dl_perception"
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def header(number, frame_id="camera"):
    """Return a header whose stamp is this whole number of seconds."""
    stamped = Header(frame_id=frame_id)
    stamped.stamp.sec = number
    return stamped


def header_at(seconds, frame_id="camera"):
    """Return a header whose stamp may have a fraction of a second."""
    stamped = Header(frame_id=frame_id)
    stamped.stamp.sec, stamped.stamp.nanosec = divmod(round(seconds * 1e9), 10**9)
    return stamped


def image(pixels, number=0, **changes):
    """Return a bgr8 Image. `changes` replace its fields, whether they then fit the pixels or not."""
    height, width, channels = pixels.shape
    fields = {"height": height, "width": width, "step": width * channels, "encoding": "bgr8", **changes}
    return Image(header=header(number), data=array("B", pixels.tobytes()), **fields)


def image_at(pixels, seconds, frame_id="camera"):
    message = image(pixels)
    message.header = header_at(seconds, frame_id)
    return message


def encoded_image(pixels, encoding, number=0, **layout):
    """Return the Image that a camera with this encoding would send for bgr8 pixels."""
    fields = message_fields(in_encoding(pixels, encoding), encoding, **layout)
    return Image(header=header(number), **{**fields, "data": array("B", fields["data"])})


def compressed_image(data, image_format="jpeg", number=0):
    return CompressedImage(header=header(number), format=image_format, data=array("B", bytes(data)))


def boxes(message):
    """Return the boxes of a Detection2DArray as x1, y1, x2, y2."""
    corners = []
    for detection in message.detections:
        centre = detection.bbox.center.position
        half_width = detection.bbox.size_x / 2
        half_height = detection.bbox.size_y / 2
        corners.append([centre.x - half_width, centre.y - half_height, centre.x + half_width, centre.y + half_height])
    return corners


def labels(message):
    return [detection.results[0].hypothesis.class_id for detection in message.detections]


def track_ids(message):
    return [detection.id for detection in message.detections]


class LoggedProcess:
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
        """Send a signal and return the exit status. Whatever is then left of it and its children is killed."""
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
    """The test's own node, and the processes that it starts. It has its own namespace, so no test hears another."""

    def __init__(self, folder=None, namespace=None):
        context = rclpy.Context()
        # The DDS profile that the manual gives a camera. Without it a depth image may come 3 s after its colour one.
        with patch.dict(os.environ, node_environment(os.environ)):
            rclpy.init(context=context, signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
            super().__init__("peer", namespace=namespace or f"test_{secrets.token_hex(4)}", context=context)
        self._test_executor = SingleThreadedExecutor(context=context)
        self._test_executor.add_node(self)
        self._folder = folder
        self.started = []

    def start(self, *command):
        """Start a process, which ends with `close`."""
        self.started.append(LoggedProcess(command, self._folder / f"{len(self.started)}.log"))
        return self.started[-1]

    def run(self, executable="detector", namespace=None, **parameters):
        """Start one of the package's nodes, on the CPU unless `device` is given."""
        return self.start(*self.command(executable, namespace, **parameters))

    def command(self, executable="detector", namespace=None, **parameters):
        """Return the command line of `run`."""
        path = os.path.join(get_package_prefix(PACKAGE), "lib", PACKAGE, executable)
        command = [path, "--ros-args", "-r", f"__ns:={namespace or self.get_namespace()}"]
        for name, value in {"device": "cpu", **parameters}.items():
            command += ["-p", f"{name}:={value}"]
        return command

    def launch(self, file, **arguments):
        """Start one of the package's launch files. An argument that is None is left out."""
        arguments = {"namespace": self.get_namespace(), **arguments}
        values = (f"{name}:={value}" for name, value in arguments.items() if value is not None)
        return self.start("ros2", "launch", PACKAGE, file, *values)

    def listen(self, message_type, topic, qos=100):
        """Subscribe, and return the list that the topic's messages are appended to."""
        messages = []
        self.create_subscription(message_type, topic, messages.append, qos)
        return messages

    def spin(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._test_executor.spin_once(left)

    def until(self, condition, seconds=60):
        """Spin until the condition holds, and return its value. A timeout fails with every process's output."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "\n".join(["timed out", *(each.output for each in self.started)])
            self._test_executor.spin_once(0.02)
        return value

    def publish_until(self, condition, publisher, message, interval=0.2):
        """Publish a message again and again until the condition holds, and return its value."""

        def publish_and_check():
            publisher.publish(message)
            self.spin(interval)
            return condition()

        return self.until(publish_and_check)

    def connect(self, camera, results, message):
        """Publish until there is an answer, which shows that discovery is complete both ways, and forget it."""
        results.clear()
        self.publish_until(lambda: results, camera, message, interval=0.3)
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
                self._test_executor.spin_once(0.02)
                if results[-1].header == last.header:
                    return
        raise AssertionError("\n".join(["the last frame got no result", *(each.output for each in self.started)]))

    def call(self, service_type, name, **fields):
        """Call a service, and return its response."""
        future = self.begin_call(service_type, name, **fields)
        self.until(future.done)
        return future.result()

    def begin_call(self, service_type, name, **fields):
        """Call a service, and return the future of its response."""
        client = self.create_client(service_type, name)
        self.until(client.service_is_ready)
        self._await_client_discovery(name.rpartition("/")[0])
        return client.call_async(service_type.Request(**fields))

    def _await_client_discovery(self, node):
        """Fast DDS drops a response if the server has not yet discovered its client (ros2/ros2 issue 1253).

        Clients are announced in order, so an answer to a later one, whose request is safe to repeat, ends that risk.
        """
        probe = self.create_client(ListParameters, f"{node}/list_parameters")
        futures = []

        def answered():
            futures.append(probe.call_async(ListParameters.Request()))
            self._test_executor.spin_until_future_complete(futures[-1], 0.2)
            return any(future.done() for future in futures)

        self.until(probe.service_is_ready)
        self.until(answered)

    def close(self):
        for started in self.started:
            started.stop()
        context = self.context
        self.destroy_node()
        rclpy.shutdown(context=context)
