"""Many 720p cameras at 30 Hz, each with a node in a process of its own, beside nodes that only echo the header.

    scripts/env python benchmarks/cameras.py video.avi yolov8n.onnx --cameras 32
    scripts/env python benchmarks/cameras.py video.avi yolov8n.onnx --cameras 16 --one-publisher

Several models take turns among the cameras. A latency runs from the call of `publish` to the arrival of the answer in
this process's DDS, which stamps it. Answers wait in deep queues, and not in a publishing process: one that fell behind
would have no time to take them, and they would look lost.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from frames import frames_720p, keep_ros_local
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.ros.discovery import finding_all_local_processes
from jsk_dl_perception.ros.launch.environment import profile_variable

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.machine import processes
from support.ros import Peer, image

RATE = 30
CLIP_FRAMES = 4
QUEUE_DEPTH = 300
START_SECONDS = 120
STOP_SECONDS = 10
# A publisher that cannot keep the rate stops after this many times the planned time.
OVERTIME = 1.5


def number_of(message):
    seconds, nanoseconds = struct.unpack_from("<iI", message, 4)
    return round((seconds + nanoseconds / 1e9) * RATE)


class Camera:
    """Publishes through rcl, as a driver in C++ does. rclpy would copy each frame once more, and hold the GIL."""

    def __init__(self, node, index, clip, qos):
        self._index = index
        self._clip = [np.frombuffer(frame, np.uint8).copy() for frame in clip]
        self._publisher = node.create_publisher(Image, f"/camera_{index}/image", qos)
        self._publish = ctypes.CDLL("librcl.so").rcl_publish_serialized_message

    def play(self, numbers, began, stagger):
        """Publish the frames of these numbers, and return when each was sent."""
        sent = {}
        for tick, number in enumerate(numbers):
            frame = self._clip[number % len(self._clip)]
            struct.pack_into("<iI", frame, 4, *divmod(number * 10**9 // RATE, 10**9))
            # An rcl_serialized_message_t: the address, the length, the capacity, and an allocator that is not used.
            message = (ctypes.c_size_t * 8)(frame.ctypes.data, len(frame), len(frame))
            time.sleep(max(began + tick / RATE + self._index * stagger - time.time(), 0))
            sent[self._index, number] = time.time()
            if status := self._publish(ctypes.c_void_p(self._publisher.handle.pointer), message, None):
                raise RuntimeError(f"rcl cannot publish: error {status}")
            if time.time() > began + OVERTIME * len(numbers) / RATE:
                break
        return sent


def drive(commands, indices, clip, options):
    """Be the process of these cameras, with a thread for each. A command holds the arguments of `Camera.play`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if options.default_profile:
        del os.environ[profile_variable(os.environ)]
    rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
    node = rclpy.create_node(f"driver_{indices[0]}", enable_rosout=False, start_parameter_services=False)
    cameras = [Camera(node, index, clip, qos_profile_sensor_data if options.best_effort else 5) for index in indices]
    commands.send(None)
    with ThreadPoolExecutor(len(cameras)) as threads:
        # The timeout ends a process whose parent has been killed.
        while commands.poll(2 * START_SECONDS) and (command := commands.recv()):
            plays = [threads.submit(camera.play, *command) for camera in cameras]
            commands.send({key: at for play in plays for key, at in play.result().items()})
    node.destroy_node()
    rclpy.shutdown()


def stop(process):
    process.join(5)
    process.kill()


class Rig:
    """The cameras' processes, a node for each camera, and the subscriptions to their answers."""

    def __init__(self, options, clip, clean_up):
        self.options = options
        self._next_number = 0
        self._drivers = {}
        cameras = range(options.cameras)
        # They are forked before this process starts ROS.
        for group in [cameras] if options.one_publisher else [[camera] for camera in cameras]:
            ours, theirs = multiprocessing.Pipe()
            driver = multiprocessing.get_context("fork").Process(target=drive, args=(theirs, group, clip, options))
            driver.start()
            clean_up.callback(stop, driver)
            self._drivers[psutil.Process(driver.pid)] = ours
        clean_up.callback(self._command, None)
        self._replies(START_SECONDS)
        os.environ["JSK_DL_RUNTIME_DIR"] = folder = clean_up.enter_context(tempfile.TemporaryDirectory())
        with finding_all_local_processes():
            self.peer = Peer(Path(folder))
        clean_up.callback(self.peer.close)
        self._answers = [self._subscribe(Detection2DArray, f"/camera_{each}/detector/detections") for each in cameras]
        self._diagnostics = self._subscribe(DiagnosticArray, "/diagnostics")
        self._counts = {}

    @contextmanager
    def nodes(self, kind):
        """Run a `detector` or an `echo` node for each camera, and yield their processes once all have answered."""
        started = [self.peer.start(*self.node_command(kind, camera)) for camera in range(self.options.cameras)]
        running = [psutil.Process(node.process.pid) for node in started]
        try:
            waiting = set(range(self.options.cameras))
            deadline = time.monotonic() + START_SECONDS
            while waiting:
                for node in started:
                    if node.process.poll() is not None:
                        sys.exit(f"a node has ended:\n{node.output}")
                if time.monotonic() > deadline:
                    sys.exit(f"cameras {sorted(waiting)} have had no answer in {START_SECONDS} s")
                waiting -= {camera for camera, _ in self.play(1)[1]}
            yield running
        finally:
            for node in started:
                node.process.send_signal(signal.SIGINT)
            for node in psutil.wait_procs(running, STOP_SECONDS)[1]:
                node.kill()
            self.peer.started.clear()
            self._take(self._diagnostics, raw=True)
            self._counts.clear()

    def node_command(self, kind, camera):
        options = self.options
        namespace = f"/camera_{camera}"
        if kind == "echo":
            flags = ["--best-effort"] if options.best_effort else []
            return [sys.executable, Path(__file__).with_name("peer_nodes.py"), namespace, *flags]
        model = options.models[camera % len(options.models)]
        return self.peer.command(namespace=namespace, model=model, device=options.device, cpu_fallback=False)

    def play(self, count, staggered=False, linger=0.3):
        """Publish `count` frames from each camera. Return when each was sent and answered, by camera and number."""
        numbers = range(self._next_number, self._next_number + count)
        self._next_number += count
        self._command((numbers, time.time() + 0.03, staggered / RATE / self.options.cameras))
        answered = {}
        for seconds in [1] * (count // RATE - 1):
            time.sleep(seconds)
            answered |= self._take_answers()
        sent = {key: at for reply in self._replies(count / RATE + 20) for key, at in reply.items()}
        time.sleep(linger)
        answered |= self._take_answers()
        return sent, {key: at for key, at in answered.items() if key in sent}

    def measure(self, nodes, seconds, staggered):
        """Return a line of figures."""
        self.play(RATE // 2, staggered, linger=0.1)
        groups = {"node": nodes, "worker": processes("server"), "publishers": list(self._drivers)}
        before = {name: cpu_seconds(group) for name, group in groups.items()}
        count = round(seconds * RATE)
        sent, answered = self.play(count, staggered)
        # The cores are for the time in which the frames were sent, so that a late publisher does not flatter them.
        played = len(sent) / self.options.cameras / RATE
        cores = {name: (cpu_seconds(group) - before[name]) / played for name, group in groups.items()}
        times = [[at for (camera, _), at in sent.items() if camera == each] for each in range(self.options.cameras)]
        rate = min((len(each) - 1) / (each[-1] - each[0]) if len(each) > 1 else 0 for each in times)
        latencies = [1000 * (at - sent[key]) for key, at in answered.items()] or [np.nan]
        median, p99 = np.percentile(latencies, [50, 99])
        due = count * self.options.cameras
        return (
            f"{len(answered)} of {due} answered ({len(answered) / due:.2%}), {len(sent)} sent at {rate:.1f} Hz; "
            f"median {median:.1f} ms, p99 {p99:.1f} ms; cores: a node {cores['node'].mean():.3f} "
            f"(most {cores['node'].max():.3f}), the worker {cores['worker'].sum():.2f}, "
            f"the publishers {cores['publishers'].sum():.2f}"
        )

    def describe(self, nodes):
        """Return a line with the nodes' memory, and their own counts of frames since they started."""
        memory = [node.memory_full_info() for node in nodes]
        resident, proportional = np.mean([(each.rss, each.pss) for each in memory], axis=0) / 2**20
        for report, _ in self._take(self._diagnostics, raw=False):
            self._counts |= {status.name: {pair.key: pair.value for pair in status.values} for status in report.status}
        keys = [key for key in next(iter(self._counts.values()), ()) if key.startswith("frames_")]
        totals = [f", {key} {sum(int(values[key]) for values in self._counts.values())}" for key in keys]
        return f"a node has {resident:.0f} MiB resident, PSS {proportional:.0f} MiB{''.join(totals)}"

    def _command(self, command):
        for pipe in self._drivers.values():
            with suppress(OSError):
                pipe.send(command)

    def _replies(self, seconds):
        deadline = time.monotonic() + seconds
        if not all(pipe.poll(max(deadline - time.monotonic(), 0)) for pipe in self._drivers.values()):
            sys.exit("a publishing process is stuck")
        return [pipe.recv() for pipe in self._drivers.values()]

    def _subscribe(self, message_type, topic):
        return self.peer.create_subscription(message_type, topic, print, QUEUE_DEPTH)

    def _take(self, subscription, raw):
        """Return the waiting messages, each with its info. An executor would take a core for so many topics."""
        return list(iter(lambda: subscription.handle.take_message(subscription.msg_type, raw), None))

    def _take_answers(self):
        return {
            (camera, number_of(data)): info["received_timestamp"] / 1e9
            for camera, subscription in enumerate(self._answers)
            for data, info in self._take(subscription, raw=True)
        }


def cpu_seconds(group):
    """Return each process's processor time, from its clock, which is finer than the ticks in /proc."""
    return np.array([time.clock_gettime(~process.pid << 3 | 2) for process in group])


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+", type=os.path.abspath)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--one-publisher", action="store_true", help="one process publishes all cameras")
    parser.add_argument("--best-effort", action="store_true")
    parser.add_argument("--default-profile", action="store_true", help="the cameras lack the package's DDS profile")
    phases = ["together", "staggered"]
    parser.add_argument("--phases", nargs="+", choices=phases, default=phases, help="when the cameras fire")
    parser.add_argument("--nodes", nargs="+", choices=["detector", "echo"], default=["detector", "echo"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=10)
    return parser.parse_args(arguments)


def read_clip(video):
    return [serialize_message(image(frame)) for frame in frames_720p(video, CLIP_FRAMES)]


def main():
    options = parse_options()
    if "fastrtps" not in rclpy.get_rmw_implementation_identifier():
        sys.exit("this needs Fast DDS, since only that stamps a message as it arrives")
    keep_ros_local()
    with ExitStack() as clean_up:
        rig = Rig(options, read_clip(options.video), clean_up)
        for kind in options.nodes:
            with rig.nodes(kind) as nodes:
                for phase in options.phases:
                    print(f"{kind}, {phase}: {rig.measure(nodes, options.seconds, phase == 'staggered')}", flush=True)
                print(f"{kind}: {rig.describe(nodes)}", flush=True)


if __name__ == "__main__":
    main()
