"""Detector nodes as real processes, with 720p cameras at 30 Hz and the package's DDS profile for all.

    scripts/env python benchmarks/through_ros.py latency video.avi yolov8n.onnx
    scripts/env python benchmarks/through_ros.py depth video.avi yolov8n.onnx
    scripts/env python benchmarks/through_ros.py idle video.avi yolov8n.onnx

latency: from publishing a frame to receiving its detections, beside the nodes of peer_nodes.py. It needs Ultralytics.
depth: nodes with 3D for 10 objects, from 848x480 depth in another frame, beside a plain one that is sent the same.
idle: the processor time of a node, its supervisor and its worker once the frames have stopped.
"""

import argparse
import os
import struct
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from frames import frames_720p, keep_ros_local
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.depth_camera import camera_info, depth_image, transform
from support.machine import processes
from support.ros import LATCHED, Peer, image
from support.scenes import BARREL, Lens
from support.tabletop import Box, Cylinder, Viewpoint, trace

RATE = 30


class Camera:
    """Publishes a clip and times the results. Both stay serialised, so that little of a latency is its own."""

    def __init__(self, peer, name, clip):
        self.namespace = f"{peer.get_namespace()}/{name}"
        self.sent = []
        self.latencies = {}
        self._clip = clip
        self._publisher = peer.create_publisher(Image, f"{name}/image", 5)
        peer.create_subscription(Detection2DArray, f"{name}/detector/detections", self._receive, 10, raw=True)

    def publish(self):
        data = stamped(self._clip[len(self.sent) % len(self._clip)], len(self.sent))
        self.sent.append(time.perf_counter())
        self._publisher.publish(data)

    def _receive(self, data):
        self._record_latency(self.latencies, data)

    def _record_latency(self, latencies, data):
        seconds, nanoseconds = struct.unpack_from("<iI", data, 4)
        number = round((seconds + nanoseconds / 1e9) * RATE)
        latencies[number] = 1000 * (time.perf_counter() - self.sent[number])


class DepthCamera(Camera):
    """A camera that also sends each frame's depth just before the frame."""

    def __init__(self, peer, name, clip):
        super().__init__(peer, name, clip)
        self.latencies_3d = {}
        depth_lens = Lens((848, 480), 425.0)
        pillars = [Cylinder((2.5 + index % 3 / 2, index / 2 - 2.5, 0), 0.12, 1.7) for index in range(11)]
        wall = Box((5, 0, 0), (0.1, 20, 9))
        metres = trace(depth_lens, Viewpoint((0, 0.059, 1), (1, 0.059, 1)), wall, *pillars, noise=0.002).metres
        self._depth = peer.create_publisher(Image, f"{name}/depth/image", 5)
        self._metres = memoryview(serialize_message(depth_image(metres, 0, frame_id="depth")))
        for topic, lens in (("", Lens((1280, 720), 910.0, BARREL.d)), ("/depth", depth_lens)):
            peer.create_publisher(CameraInfo, f"{name}{topic}/camera_info", LATCHED).publish(camera_info(lens))
        topic = f"{name}/detector/detections_3d"
        peer.create_subscription(
            Detection3DArray, topic, partial(self._record_latency, self.latencies_3d), 10, raw=True
        )

    def publish(self):
        self._depth.publish(stamped(self._metres, len(self.sent)))
        super().publish()


def stamped(message, number):
    """Return a serialised message with the stamp of the frame of this number."""
    return b"".join([message[:4], struct.pack("<iI", *divmod(number * 10**9 // RATE, 10**9)), message[12:]])


def play(peer, cameras, count):
    """Publish `count` frames. Return each camera's latencies for those that were answered, and the rate reached."""
    firsts = [len(camera.sent) for camera in cameras]
    began = time.monotonic()
    for tick in range(1, count + 1):
        for camera in cameras:
            camera.publish()
        peer.spin(max(began + tick / RATE - time.monotonic(), 0.001))
    rate = count / (time.monotonic() - began)
    peer.spin(0.3)
    answered = []
    for camera, first in zip(cameras, firsts, strict=True):
        answered.append([ms for number, ms in camera.latencies.items() if number >= first])
    return answered, rate


def start(peer, cameras, models, device, **settings):
    for index, camera in enumerate(cameras):
        model = models[index % len(models)]
        peer.run(namespace=camera.namespace, model=model, device=device, cpu_fallback=False, **settings)


def warm_up(peer, cameras):
    peer.until(lambda: all(play(peer, cameras, 1)[0]), 120)
    play(peer, cameras, RATE)


def latency(peer, clip, options):
    others = {"echo": [], **{f"ultralytics_fp{bits}": [options.weights, bits] for bits in (32, 16)}}
    cameras = {name: Camera(peer, name, clip) for name in ("ours", *others)}
    start(peer, [cameras["ours"]], options.models, options.device)
    for name, arguments in others.items():
        peer.start(sys.executable, Path(__file__).with_name("peer_nodes.py"), cameras[name].namespace, *arguments)
    warm_up(peer, list(cameras.values()))
    times = {name: [] for name in cameras}
    for _ in range(4):
        for name, camera in cameras.items():
            times[name] += play(peer, [camera], int(options.seconds * RATE / 16))[0][0]
    added = {name: np.median(values) - np.median(times["echo"]) for name, values in times.items()}
    for name, values in times.items():
        median, p99 = np.percentile(values, [50, 99])
        print(
            f"{name:<18} {len(values)} frames   median {median:6.2f} ms   p99 {p99:6.2f} ms   adds {added[name]:.2f} ms"
        )
    print(f"ours adds {added['ours'] / min(added['ultralytics_fp32'], added['ultralytics_fp16']):.2f} of the peer's")


def depth(peer, clip, options):
    in_3d = {"depth": "depth/image", "target_frame": "odom"}
    nodes = {
        "plain": {},
        "surface": in_3d,
        "tracked": in_3d | {"track": True},
        "upright": in_3d | {"box_3d": "upright"},
    }
    cameras = {name: DepthCamera(peer, name, clip) for name in nodes}
    # The camera looks along x, and z is up.
    transforms = [transform("odom", "camera", (0, 0, 1), (-0.5, 0.5, -0.5, 0.5))]
    transforms.append(transform("camera", "depth", (-0.059, 0, 0)))
    peer.create_publisher(TFMessage, "/tf_static", LATCHED).publish(TFMessage(transforms=transforms))
    for name, settings in nodes.items():
        start(peer, [cameras[name]], options.models, options.device, score_thresh=0.01, max_detections=10, **settings)
    warm_up(peer, list(cameras.values()))
    for camera in cameras.values():
        camera.latencies.clear()
        camera.latencies_3d.clear()
    count = int(options.seconds * RATE / 16)
    for camera in [*cameras.values()] * 4:
        play(peer, [camera], count)
    for name, camera in cameras.items():
        in_2d = camera.latencies
        added = [ms - in_2d[number] for number, ms in camera.latencies_3d.items() if number in in_2d]
        for part, values in {"2D": [*in_2d.values()], "3D": [*camera.latencies_3d.values()], "3D - 2D": added}.items():
            if values:
                median, p99 = np.percentile(values, [50, 99])
                print(f"{name:<8} {part:<8} {len(values)} of {4 * count}   median {median:6.2f} ms   p99 {p99:6.2f} ms")


def idle(peer, clip, options):
    camera = Camera(peer, "camera", clip)
    start(peer, [camera], options.models, options.device)
    warm_up(peer, [camera])
    peer.spin(2)
    parts = {"node": psutil.Process(peer.started[0].process.pid)}
    parts |= {role: processes(role)[0] for role in ("supervisor", "server")}
    before = {name: sum(part.cpu_times()[:2]) for name, part in parts.items()}
    peer.spin(options.seconds)
    shares = {name: (sum(part.cpu_times()[:2]) - before[name]) / options.seconds for name, part in parts.items()}
    print(*(f"{name} {share:.2%}," for name, share in shares.items()), f"together {sum(shares.values()):.2%} of a core")


def main():
    cases = {case.__name__: case for case in (latency, depth, idle)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("video")
    parser.add_argument("models", nargs="+", type=os.path.abspath)
    parser.add_argument("--weights", default="yolov8n.yaml", help="the peer's model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    keep_ros_local()
    clip = [memoryview(serialize_message(image(frame))) for frame in frames_720p(options.video, 30)]
    with tempfile.TemporaryDirectory() as folder, closing(Peer(Path(folder))) as peer:
        os.environ["JSK_DL_RUNTIME_DIR"] = folder
        cases[options.case](peer, clip, options)


if __name__ == "__main__":
    main()
