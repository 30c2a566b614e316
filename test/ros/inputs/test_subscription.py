"""When and how the node subscribes to its camera."""

from array import array

import cv2
import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import String
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo

from support.detector_node import RED, change_state, next_status, result_for, set_parameters
from support.ros import LATCHED, header, image, labels


def test_the_subscription_follows_the_cameras_reliability_and_type(peer, spotter):
    node = peer.run(model=spotter)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.until(lambda: "detecting on" in node.output)
    jpeg = CompressedImage(format="", data=array("B", cv2.imencode(".jpg", RED)[1].tobytes()))
    for message, qos, reliability in [
        (image(RED), qos_profile_sensor_data, ReliabilityPolicy.BEST_EFFORT),
        (image(RED), 5, ReliabilityPolicy.RELIABLE),
        (jpeg, 5, ReliabilityPolicy.RELIABLE),
    ]:
        camera = peer.create_publisher(type(message), "image", qos)
        peer.connect(camera, results, message)
        assert labels(result_for(peer, camera, results, message)) == ["red"]
        (subscription,) = peer.get_subscriptions_info_by_topic(camera.topic_name)
        assert subscription.qos_profile.reliability == reliability
        peer.destroy_publisher(camera)


def test_a_missing_camera_is_explained(peer, spotter):
    peer.create_publisher(Image, "other/image_raw", 1)
    node = peer.run(model=spotter)
    topic = f"{peer.get_namespace()}/image"
    peer.until(
        lambda: f"nothing publishes {topic}; image topics: {peer.get_namespace()}/other/image_raw\n" in node.output
    )
    wrong = peer.create_publisher(String, "image", 1)
    peer.until(lambda: f"{topic} carries std_msgs/msg/String" in node.output)
    peer.destroy_publisher(wrong)
    peer.create_publisher(Image, "image", 1)
    peer.until(lambda: f"{topic} has a publisher, but no frame has come" in node.output)
    assert next_status(peer)[0].level == DiagnosticStatus.WARN


def test_a_lazy_node_subscribes_only_while_someone_listens(peer, spotter):
    node = peer.run(model=spotter, lazy="true", depth="depth")
    camera, depth = (peer.create_publisher(Image, topic, 1) for topic in ("image", "depth"))
    info = peer.create_publisher(CameraInfo, "camera_info", LATCHED)
    info.publish(CameraInfo())
    peer.listen(LabelInfo, "detector/label_info", LATCHED)

    def subscribed(*counts):
        peer.until(lambda: [each.get_subscription_count() for each in (camera, depth, info)] == list(counts))

    next_status(peer, lambda status, _: status.message == "resting, since nobody listens")
    peer.spin(3.5)
    subscribed(0, 0, 0)
    assert next_status(peer)[0].level == DiagnosticStatus.OK and "no frame has come" not in node.output
    for kind, topic, counts in [(Detection3DArray, "detections_3d", (1, 1, 1)), (Image, "image", (1, 0, 0))]:
        listener = peer.create_subscription(kind, f"detector/{topic}", print, 1)
        subscribed(*counts)
        peer.destroy_subscription(listener)
        subscribed(0, 0, 0)
    assert set_parameters(peer, lazy=False).successful
    subscribed(1, 1, 1)
    assert change_state(peer, "deactivate")[0]
    subscribed(0, 0, 0)
    assert set_parameters(peer, lazy=True).successful and change_state(peer, "activate")[0]

    overlays = peer.listen(CompressedImage, "detector/image/compressed")
    overlay = peer.publish_until(lambda: overlays, camera, image(RED, 7))[0]
    assert (overlay.header, overlay.format) == (header(7), "bgr8; jpeg compressed bgr8")
    drawn = cv2.imdecode(np.asarray(overlay.data), cv2.IMREAD_COLOR)
    assert np.abs(drawn[60, 100] - np.array((0, 0, 255))).max() < 9 and drawn[26:40, 80:120].mean() > 99
