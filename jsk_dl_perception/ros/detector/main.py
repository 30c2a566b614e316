"""The three detector executables, which differ in name and default model."""

from contextlib import ExitStack
from functools import partial

from jsk_dl_perception.errors import exit_status
from jsk_dl_perception.ros.process import WAIT_SECONDS, forward_logging, run
from jsk_dl_perception.settings import DETECTOR
from jsk_dl_perception.signals import defer_stop


def _serve(name: str, model: str) -> int:
    # Imported once signals are handled, since a Ctrl-C may come while OpenCV loads, which would swallow it.
    with defer_stop():
        from rclpy.executors import SingleThreadedExecutor
        from rclpy.lifecycle import TransitionCallbackReturn

        from jsk_dl_perception.ros.detector.node import DetectorNode

    with ExitStack() as clean_up:
        # A node that is half made or half destroyed leaves its DDS segments in /dev/shm.
        with defer_stop():
            node = DetectorNode(name, model)
            executor = SingleThreadedExecutor()
            clean_up.callback(node.destroy_node)
            clean_up.callback(node.release)
        forward_logging(node)
        if node.settings().autostart:
            for transition in (node.trigger_configure, node.trigger_activate):
                if transition() != TransitionCallbackReturn.SUCCESS:
                    return exit_status(node.failure)
        executor.add_node(node)
        while True:
            executor.spin_once(WAIT_SECONDS)


def _main(name: str, model: str) -> int:
    return run(name, partial(_serve, name, model))


detector = partial(_main, "detector", DETECTOR["model"].default)
ssd_object_detector = partial(_main, "ssd_object_detector", "ssd-mobilenet-v1")
yolo_object_detector = partial(_main, "yolo_object_detector", "yolox-nano")
