"""The three detector executables, which differ in name and default model."""

from contextlib import ExitStack

from jsk_dl_perception.errors import exit_status
from jsk_dl_perception.ros.process import SPIN_SECONDS, forward_logging, run_with_ros
from jsk_dl_perception.settings import DetectorSettings
from jsk_dl_perception.signals import defer_stop


def detector() -> int:
    """Run the `detector` node, and return its exit status."""
    return _run("detector", DetectorSettings.model)


def ssd_object_detector() -> int:
    """Run the `ssd_object_detector` node, and return its exit status."""
    return _run("ssd_object_detector", "ssd-mobilenet-v1")


def yolo_object_detector() -> int:
    """Run the `yolo_object_detector` node, and return its exit status."""
    return _run("yolo_object_detector", "yolox-nano")


def _run(name: str, default_model: str) -> int:
    return run_with_ros(name, lambda: _spin(name, default_model))


def _spin(name: str, default_model: str) -> int:
    """Start the node and spin until a signal comes. Returns only if it cannot start."""
    # Imported once signals are handled, since a Ctrl-C may come while OpenCV loads, which would swallow it.
    with defer_stop():
        from rclpy.lifecycle import TransitionCallbackReturn

        from jsk_dl_perception.ros.detector.node import DetectorNode
        from jsk_dl_perception.ros.inputs.executor import InputExecutor

    with ExitStack() as clean_up:
        # A node that is half made or half destroyed leaves its DDS segments in /dev/shm.
        with defer_stop():
            node = DetectorNode(name, default_model)
            executor = InputExecutor()
            executor.add_node(node)
            clean_up.callback(node.destroy_node)
            clean_up.callback(node.release)
            clean_up.callback(executor.stop)
        forward_logging(node)
        if node.settings().autostart:
            for transition in (node.trigger_configure, node.trigger_activate):
                if transition() != TransitionCallbackReturn.SUCCESS:
                    return exit_status(node.configure_error)
        executor.start()
        while True:
            executor.spin_once(SPIN_SECONDS)
