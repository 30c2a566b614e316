"""A launch_testing description: SSD and YOLO nodes on a 720p video at 30 Hz. test_launch_files.py runs it."""

import os
import time
import unittest
from itertools import islice

import cv2
import launch_testing
import numpy as np
from ament_index_python.packages import get_package_share_directory
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.ros.launch.environment import node_environment
from launch import LaunchDescription
from support import oracle
from support.machine import has_mapped, has_opened_gpu, processes, ready_spare, shared
from support.ros import PACKAGE, Peer, boxes, image

DEVICE = os.environ["JSK_DL_TEST_DEVICE"]
NAMESPACE = f"test_{os.getpid()}"
FRAMES = 150 if DEVICE == "cpu" else 795
NODES = {
    "ssd": (shared("models/onnx/ssd_mobilenet_v1.onnx"), oracle.ssd_mobilenet),
    "yolo": (shared("models/onnx/yolox_nano.onnx"), oracle.yolox),
}


def generate_test_description():
    path = os.path.join(get_package_share_directory(PACKAGE), "launch/ssd_and_yolo.launch.py")
    arguments = {f"{prefix}_model": str(model) for prefix, (model, _) in NODES.items()}
    arguments |= {"namespace": NAMESPACE, "image": "camera/image_raw", "device": DEVICE, "cpu_fallback": "false"}
    include = IncludeLaunchDescription(PythonLaunchDescriptionSource(path), launch_arguments=arguments.items())
    return LaunchDescription([include, launch_testing.actions.ReadyToTest()])


def video():
    capture = cv2.VideoCapture(str(shared("data/video/vtest.avi")))
    while (frame := capture.read()[1]) is not None:
        yield cv2.resize(frame, (1280, 720))


def rows_of(message):
    """Return a row for each detection: its box, its score and its class id."""
    best = [detection.results[0].hypothesis for detection in message.detections]
    # With no names given, a class's name is its number.
    rows = [[*box, each.score, int(each.class_id)] for box, each in zip(boxes(message), best, strict=True)]
    return np.reshape(rows, (-1, 6))


class WhileRunning(unittest.TestCase):
    def test_boxes_and_processes(self, proc_output):
        for prefix in NODES:
            proc_output.assertWaitFor("detecting on", process=f"{prefix}_object_detector", timeout=120)
        frames = [image(pixels, number) for number, pixels in enumerate(islice(video(), FRAMES))]
        results = self.play(frames)

        nodes = [
            process
            for process in processes()
            if any(part.endswith("_object_detector") for part in process.cmdline()[:2])
        ]
        self.assertEqual(len(nodes), 2)
        (server,) = processes("server")
        spares = [] if DEVICE == "cpu" else [ready_spare()]
        # Importing CuPy maps the driver's library, which the spare then never calls.
        with_cuda = [process for process in processes() if has_mapped(process, "libcuda") and process not in spares]
        print(
            f"measured: {len(nodes)} node processes; {len(with_cuda)} of {len(processes())} processes have CUDA loaded"
        )
        self.assertEqual(with_cuda, [] if DEVICE == "cpu" else [server])
        self.assertEqual(list(filter(has_opened_gpu, processes())), with_cuda)

        for prefix, (path, reference) in NODES.items():
            session = oracle.session(path)
            ours = []
            theirs = []
            for result in results[prefix]:
                expected = reference(session, np.reshape(frames[result.header.stamp.sec].data, (720, 1280, 3)))
                ours += oracle.matched(rows_of(result), expected)
                theirs += oracle.matched(expected, rows_of(result))
            print(
                f"measured: {prefix} answered {len(results[prefix])} of {FRAMES} frames; {np.mean(ours):.2%} of its "
                f"{len(ours)} boxes and {np.mean(theirs):.2%} of ONNX Runtime's {len(theirs)} have a match"
            )
            self.assertGreater(len(theirs), 20)
            self.assertGreaterEqual(min(np.mean(ours), np.mean(theirs)), 0.95)

    def play(self, frames):
        # The camera needs the large segment too.
        os.environ.update(node_environment(os.environ))
        peer = Peer(namespace=NAMESPACE)
        self.addCleanup(peer.close)
        camera = peer.create_publisher(Image, "camera/image_raw", 5)
        results = {prefix: peer.listen(Detection2DArray, f"{prefix}_object_detector/detections") for prefix in NODES}
        for answers in results.values():
            peer.connect(camera, answers, frames[0])
        for answers in results.values():
            answers.clear()
        began = time.monotonic()
        for number, frame in enumerate(frames):
            peer.spin(max(0.001, began + number / 30 - time.monotonic()))
            camera.publish(frame)
        print(f"measured: published at {(len(frames) - 1) / (time.monotonic() - began):.1f} Hz")
        peer.until(lambda: all(answers and answers[-1].header == frames[-1].header for answers in results.values()))
        return results


@launch_testing.post_shutdown_test()
class Afterwards(unittest.TestCase):
    def test_both_nodes_exit_cleanly(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
