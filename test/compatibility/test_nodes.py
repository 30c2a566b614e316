"""The parameters, topics and diagnostics of the nodes, and the launch files, as released."""

import json
import os
import secrets
import signal
import subprocess
import time
from array import array
from contextlib import ExitStack
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import rclpy
from ament_index_python.packages import get_package_prefix, get_package_share_directory
from compatibility.released import NAMES, STORED, assert_includes, frame, stored
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import GetState
from rcl_interfaces.srv import GetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo

PACKAGE = "jsk_dl_perception"
MODELS = {"detector": "yolox-nano", "ssd_object_detector": "ssd-mobilenet-v1", "yolo_object_detector": "yolox-nano"}
DEFAULTS = {
    "model": "yolox-nano",
    "label_names": "",
    "device": "cuda",
    "cpu_fallback": True,
    "precision": "auto",
    "use_cudnn": True,
    "cpu_threads": "",
    "match_aspect": False,
    "multi_label": False,
    "score_thresh": 0.25,
    "nms_thresh": "",
    "max_detections": 100,
    "classes": "",
    "track": False,
    "track_thresh": 0.7,
    "track_timeout": 2.0,
    "depth": "",
    "camera_info": "",
    "depth_camera_info": "",
    "rectified": "auto",
    "target_frame": "",
    "depth_tolerance": 0.05,
    "max_rate": 0.0,
    "priority": 0,
    "lazy": False,
    "autostart": True,
    "use_sim_time": False,
}
OUTPUTS = {
    "detections": "vision_msgs/msg/Detection2DArray",
    "image": "sensor_msgs/msg/Image",
    "image/compressed": "sensor_msgs/msg/CompressedImage",
    "label_info": "vision_msgs/msg/LabelInfo",
    "vision_info": "vision_msgs/msg/VisionInfo",
    "transition_event": "lifecycle_msgs/msg/TransitionEvent",
    "detections_3d": "vision_msgs/msg/Detection3DArray",
    "markers": "visualization_msgs/msg/MarkerArray",
    "instance_map": "sensor_msgs/msg/Image",
    "class_map": "sensor_msgs/msg/Image",
    "keypoints": "sensor_msgs/msg/PointCloud2",
    "keypoints_3d": "sensor_msgs/msg/PointCloud2",
    "keypoint_info": "vision_msgs/msg/LabelInfo",
}
INPUTS = {
    "color/image_raw": "sensor_msgs/msg/Image",
    "color/info": "sensor_msgs/msg/CameraInfo",
    "depth/image_raw": "sensor_msgs/msg/Image",
    "depth/info": "sensor_msgs/msg/CameraInfo",
}
LAUNCH_ARGUMENTS = stored("outputs/launch_arguments.json")
# It prints each file's arguments with their defaults, and how many nodes each shipped pipeline has. It starts none.
READ_LAUNCH_FILES = """
import json, pathlib
from ament_index_python.packages import get_package_share_directory
from launch import LaunchContext
from launch.launch_description_sources import get_launch_description_from_python_launch_file as load
from launch.utilities import perform_substitutions
from launch_ros.actions import Node

def count_nodes(entities, context):
    return sum(1 if isinstance(each, Node) else count_nodes(each.visit(context) or [], context) for each in entities)

folder = pathlib.Path(get_package_share_directory("jsk_dl_perception"), "launch")
arguments = {}
for path in folder.glob("*.launch.py"):
    declared = load(str(path)).get_launch_arguments()
    arguments[path.name] = {each.name: perform_substitutions(LaunchContext(), each.default_value) for each in declared}
nodes = {}
for name in ("cpu_board", "realsense", "usb_camera", "zed"):
    context = LaunchContext()
    context.launch_configurations["config"] = name
    nodes[name] = count_nodes(load(str(folder / "pipeline.launch.py")).entities, context)
print(json.dumps({"arguments": arguments, "nodes": nodes}))
"""


class Client:
    """The test's own node, in a namespace of its own, and the processes that it starts."""

    def __init__(self, workspace, variables, stack):
        self.namespace = f"/test_{secrets.token_hex(4)}"
        self._environment = workspace.environment | variables
        self._stack = stack
        self._log = workspace.folder / "nodes.log"
        context = rclpy.Context()
        # Fast DDS reads a profile only for a process's first node. Without it, later tests would lose large frames.
        profile = os.path.join(get_package_share_directory(PACKAGE), "config", "fastdds_localhost.xml")
        with patch.dict(os.environ, variables, FASTRTPS_DEFAULT_PROFILES_FILE=profile):
            rclpy.init(context=context, signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
            stack.callback(rclpy.shutdown, context=context)
            self.node = rclpy.create_node("client", namespace=self.namespace, context=context)
        stack.callback(self.node.destroy_node)
        self._executor = SingleThreadedExecutor(context=context)
        self._executor.add_node(self.node)

    def start(self, *command):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._stack.callback(self._stop, process)
        return process

    def run(self, executable, parameter):
        path = os.path.join(get_package_prefix(PACKAGE), "lib", PACKAGE, executable)
        return self.start(path, "--ros-args", "-r", f"__ns:={self.namespace}", "-p", parameter)

    def _stop(self, process):
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def until(self, condition):
        """Return the condition's first true value. It is tried five times a second."""
        deadline = time.monotonic() + 90
        while not (value := condition()):
            assert time.monotonic() < deadline, self._log.read_text()
            pause = time.monotonic() + 0.2
            while (left := pause - time.monotonic()) > 0:
                self._executor.spin_once(left)
        return value

    def listen(self, kind, topic, qos=10):
        messages = []
        self.node.create_subscription(kind, topic, messages.append, qos)
        return messages

    def call(self, kind, name, **fields):
        """Repeat the request, since DDS drops a response to a client that the server has not yet discovered."""
        client = self.node.create_client(kind, name)
        futures = []

        def response():
            if client.service_is_ready():
                futures.append(client.call_async(kind.Request(**fields)))
            return next((future.result() for future in futures if future.done()), None)

        return self.until(response)

    def parameters(self, node):
        values = self.call(GetParameters, f"{node}/get_parameters", names=list(DEFAULTS)).values
        return dict(zip(DEFAULTS, map(parameter_value_to_python, values), strict=True))


@pytest.fixture(scope="module")
def client(workspace):
    variables = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_LOG_DIR": str(workspace.folder / "log")}
    if os.environ.get("ROS_DISTRO") == "humble":
        variables["ROS_LOCALHOST_ONLY"] = "1"
    # Tests that run side by side must not see each other's topics.
    if name := os.environ.get("PYTEST_XDIST_WORKER"):
        variables["ROS_DOMAIN_ID"] = str(1 + int(name.removeprefix("gw")) % 100)
    with ExitStack() as stack:
        yield Client(workspace, variables, stack)


@pytest.fixture(scope="module")
def results(client):
    """Launch the stored pipeline file, and feed both of its cameras until each of these topics has a message."""
    arguments = [f"config:={STORED / 'pipeline.yaml'}", f"namespace:={client.namespace}"]
    client.start("ros2", "launch", PACKAGE, "pipeline.launch.py", *arguments)
    size = {"height": 96, "width": 128}
    depth = np.full((96, 128), 2000, np.uint16)
    calibration = CameraInfo(
        k=[100.0, 0.0, 64.0, 0.0, 100.0, 48.0, 0.0, 0.0, 1.0],
        p=[100.0, 0.0, 64.0, 0.0, 0.0, 100.0, 48.0, 0.0, 0.0, 0.0, 1.0, 0.0],
        **size,
    )
    inputs = {
        "head/color/info": calibration,
        "head/depth/info": calibration,
        "head/depth/image_raw": Image(encoding="16UC1", step=256, data=array("B", depth.tobytes()), **size),
        "head/color/image_raw": Image(encoding="bgr8", step=384, data=array("B", frame().tobytes()), **size),
        "rear/image_raw/compressed": CompressedImage(format="png", data=cv2.imencode(".png", frame())[1].tobytes()),
    }
    publishers = {topic: client.node.create_publisher(type(message), topic, 10) for topic, message in inputs.items()}
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    heard = {
        "head": client.listen(Detection2DArray, "head/colours/detections"),
        "3d": client.listen(Detection3DArray, "head/colours/detections_3d"),
        "rear": client.listen(Detection2DArray, "rear/detector/detections"),
        "overlay": client.listen(Image, "rear/detector/image"),
        "labels": client.listen(LabelInfo, "rear/detector/label_info", latched),
    }

    def publish():
        header = Header(frame_id="camera", stamp=client.node.get_clock().now().to_msg())
        for topic, message in inputs.items():
            message.header = header
            publishers[topic].publish(message)
        return all(heard.values())

    client.until(publish)
    return {name: messages[-1] for name, messages in heard.items()}


@pytest.fixture(scope="module")
def launch_files(workspace):
    return json.loads(workspace.python("-c", READ_LAUNCH_FILES, ROS_LOG_DIR=str(workspace.folder / "log")).stdout)


def labels_of(message):
    return [detection.results[0].hypothesis.class_id for detection in message.detections]


@pytest.mark.parametrize("name", LAUNCH_ARGUMENTS)
def test_launch_arguments(launch_files, name):
    assert_includes(launch_files["arguments"][name], LAUNCH_ARGUMENTS[name], name)


def test_shipped_pipelines(launch_files):
    assert launch_files["nodes"] == {"cpu_board": 1, "realsense": 1, "usb_camera": 1, "zed": 1}


@pytest.mark.parametrize("executable", MODELS)
def test_node_names_and_default_parameters(client, executable):
    process = client.run(executable, "autostart:=false")
    assert_includes(client.parameters(executable), DEFAULTS | {"model": MODELS[executable], "autostart": False})
    assert client.call(GetState, f"{executable}/get_state").current_state.label == "unconfigured"
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0


def test_a_bad_model_is_status_2(client):
    assert client.run("detector", "model:=missing.onnx").wait(90) == 2


def test_a_pipeline_file_sets_the_parameters(client, results):
    common = DEFAULTS | {"model": str(STORED / "export.onnx"), "device": "cpu"}
    assert_includes(client.parameters("rear/detector"), common)
    own = {"classes": ["red", "green"], "track": True, "score_thresh": 0.8, "priority": 5, "target_frame": "camera"}
    topics = {"depth": "depth/image_raw", "camera_info": "color/info", "depth_camera_info": "depth/info"}
    assert_includes(client.parameters("head/colours"), common | own | topics)


def test_topics_and_their_types(client, results):
    namespace = f"{client.namespace}/head"
    outputs = {f"{namespace}/colours/{name}": [kind] for name, kind in OUTPUTS.items()}
    outputs["/diagnostics"] = ["diagnostic_msgs/msg/DiagnosticArray"]
    inputs = {f"{namespace}/{name}": [kind] for name, kind in INPUTS.items()}
    inputs |= {name: ["tf2_msgs/msg/TFMessage"] for name in ("/tf", "/tf_static")}
    assert_includes(dict(client.node.get_publisher_names_and_types_by_node("colours", namespace)), outputs)
    assert_includes(dict(client.node.get_subscriber_names_and_types_by_node("colours", namespace)), inputs)
    for name in OUTPUTS:
        (publisher,) = client.node.get_publishers_info_by_topic(f"{namespace}/colours/{name}")
        assert publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE, name
        assert (publisher.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL) == name.endswith("_info"), name


def test_detections(results):
    released = stored("outputs/detect.json")["frames"][0]["detections"]
    message = results["rear"]
    assert message.header.frame_id == "camera"
    assert labels_of(message) == [each["label"] for each in released]
    for detection, expected in zip(message.detections, released, strict=True):
        centre = np.array([detection.bbox.center.position.x, detection.bbox.center.position.y])
        half = np.array([detection.bbox.size_x, detection.bbox.size_y]) / 2
        assert [*(centre - half), *(centre + half)] == pytest.approx(expected["box"], abs=0.011)
        assert detection.results[0].hypothesis.score == pytest.approx(expected["score"], abs=1e-4)
        assert (detection.header, detection.id) == (message.header, "")


def test_tracks_and_3d_boxes(results):
    for message in (results["head"], results["3d"]):
        assert labels_of(message) == ["red", "red", "green"]
        assert [detection.id for detection in message.detections] == ["1", "2", "3"]
    centre = results["3d"].detections[2].bbox.center.position
    assert (centre.x, centre.y, centre.z) == pytest.approx((0.46, 0.15, 2), abs=0.03)


def test_overlay_and_label_info(results):
    overlay = results["overlay"]
    assert (overlay.encoding, overlay.width, overlay.height) == ("bgr8", 128, 96)
    assert [(each.class_id, each.class_name) for each in results["labels"].class_map] == list(enumerate(NAMES))
    assert results["labels"].threshold == 0.25


def test_diagnostic_keys(client, results):
    reports = client.listen(DiagnosticArray, "/diagnostics")

    def values(part):
        name = f"{client.namespace[1:]}/head/colours: {part}"
        statuses = (status for report in reports for status in report.status if status.name == name)
        return {pair.key: pair.value for status in statuses for pair in status.values}

    counts = dict.fromkeys(("frames_processed", "frames_dropped", "frames_failed"), "<text>")
    detection = dict.fromkeys(("model", "rung_reason", "rate_hz", "latency_ms", "frames_received"), "<text>")
    detection |= {"device": "cpu", "precision": "fp32", "rung": "cpu", "fallback_reason": "", "worker_faults": "0"}
    assert_includes(client.until(lambda: values("detection")), counts | detection)
    assert_includes(client.until(lambda: values("3D")), counts | {"boxes_without_depth": "0"})
