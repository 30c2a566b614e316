"""The topics of masks, keypoints and oriented boxes. The tests share one lazy node, and change its model."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from sensor_msgs.msg import Image, PointCloud2
from sensor_msgs_py.point_cloud2 import read_points
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo

from jsk_dl_perception import Detections
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.ros import outputs
from jsk_dl_perception.ros.depth.locator import Locator
from jsk_dl_perception.settings import NodeSettings
from support import outliner
from support.depth_camera import DepthCamera, camera_info, position_of, transform
from support.detector_node import set_parameters
from support.ros import LATCHED, Peer, header, header_at, labels
from support.scenes import Board, Lens, render
from support.spotter import BGR, NAMES

LENS = Lens()
RING = Board((0.5, 0.0, 2.0), (0.8, 0.8), "blue", hole_radius=0.39)
PLATE = Board((-0.5, 0.1, 1.5), colour="green")
SCENE = render(LENS, RING, PLATE)
NOTHING = render(LENS)


class Rig:
    """A running node with its camera, and the subscriptions of one test."""

    def __init__(self, peer, folder):
        self.peer = peer
        self.models = {task: str(outliner.write(folder, task)) for task in ("seg", "pose", "obb")}
        self.node = peer.run(
            model=self.models["seg"], depth="depth/image", target_frame="base", track="true", lazy="true"
        )
        self.camera = DepthCamera(peer)
        self.camera.latch("camera_info", camera_info(LENS))
        self.camera.publish_static(transform("base", "camera", translation=(0, 0, 10)))
        self.unsubscribe()

    def unsubscribe(self):
        for subscription in list(self.peer.subscriptions):
            self.peer.destroy_subscription(subscription)

    def use(self, task):
        result = set_parameters(self.peer, model=self.models[task])
        assert result.successful, result.reason

    def listen(self, **types):
        """Subscribe to these topics, and return a function from a scene to its message on each."""
        inboxes = [self.peer.listen(message_type, f"detector/{name}") for name, message_type in types.items()]
        self.camera.send_until(lambda: all(inboxes), *SCENE)

        def answers(scene):
            sent = self.camera.send(*scene)
            return [self.camera.wait_for_result(inbox, sent) for inbox in inboxes]

        return answers


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROS_LOG_DIR", str(folder / "log"))
        peer = Peer(folder)
        yield Rig(peer, folder)
        peer.close()


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.unsubscribe()


def map_of(message):
    assert (message.encoding, message.step, message.is_bigendian) == ("32SC1", 4 * message.width, 0)
    return np.frombuffer(message.data, "<i4").reshape(message.height, message.width)


def points_of(cloud):
    assert cloud.row_step * cloud.height == len(cloud.data)
    points = read_points(cloud, ["x", "y", "z", "score"])
    return np.array(points.tolist()).reshape(cloud.height, cloud.width, 4)


def test_a_subscriber_rebuilds_each_objects_mask(rig):
    rig.use("seg")
    answers = rig.listen(
        detections=Detection2DArray, instance_map=Image, class_map=Image, detections_3d=Detection3DArray
    )
    detections, instances, classes, located = answers(SCENE)
    assert labels(detections) == ["green", "blue"] and all(each.id for each in detections.detections)
    assert detections.header == instances.header == classes.header == header_at(rig.camera.now)
    for index, name in enumerate(labels(detections)):
        mask = map_of(instances) == index
        truth = (SCENE[0] == BGR[name]).all(axis=2)
        assert (mask & truth).sum() / (mask | truth).sum() > 0.95
        assert ((map_of(classes) == NAMES.index(name)) == mask).all()
    assert ((map_of(instances) == -1) == (map_of(classes) == -1)).all()
    # The ring's box is mostly the wall.
    assert position_of(located.detections[1].bbox.center) == pytest.approx((0.5, 0, 12), abs=0.02)

    detections, instances, classes, _ = answers(NOTHING)
    assert not detections.detections and map_of(instances).shape == (480, 640)
    assert (map_of(instances) == -1).all() and (map_of(classes) == -1).all()


def test_keypoints_have_a_row_for_each_detection_and_names(rig):
    rig.use("pose")
    names = rig.peer.listen(LabelInfo, "detector/keypoint_info", LATCHED)
    answers = rig.listen(detections=Detection2DArray, keypoints=PointCloud2, keypoints_3d=PointCloud2)
    assert [entry.class_name for entry in rig.peer.until(lambda: names)[-1].class_map] == outliner.KEYPOINT_NAMES
    detections, flat, placed = answers(SCENE)
    assert (flat.header, placed.header) == (header_at(rig.camera.now), header_at(rig.camera.now, "base"))
    for detection, row in zip(detections.detections, points_of(flat), strict=True):
        box = detection.bbox
        x, y = box.center.position.x, box.center.position.y
        assert row == pytest.approx(np.array([(x, y, 0, 0.75), (x - box.size_x / 4, y - box.size_y / 4, 0, 0.25)]))
    assert flat.is_dense and placed.is_dense
    assert points_of(placed)[0] == pytest.approx(
        np.array([(-0.5, 0.1, 11.5, 0.75), (-0.575, 0, 11.5, 0.25)]), abs=0.005
    )

    pixels, metres = SCENE
    _, _, placed = answers((pixels, np.where(pixels[..., 1], 0, metres).astype("f4")))
    assert np.isnan(points_of(placed)[0, :, :3]).all() and not placed.is_dense
    assert len(read_points(placed, skip_nans=True)) == 2
    for cloud in answers(NOTHING)[1:]:
        assert points_of(cloud).shape == (0, 2, 4)


def test_theta_runs_counter_clockwise_and_other_topics_say_why_they_are_silent(rig):
    rig.use("seg")
    silent = [rig.peer.listen(Image, "detector/instance_map"), rig.peer.listen(PointCloud2, "detector/keypoints_3d")]
    # No other topic has a subscriber, so it is the map that wakes the node.
    rig.camera.send_until(lambda: silent[0], *SCENE)
    rig.use("obb")
    rig.peer.until(lambda: not rig.camera.colour.get_subscription_count())
    changed_at = rig.camera.now
    # A square frame, which the model does not stretch.
    pixels = np.zeros((640, 640, 3), np.uint8)
    pixels[300:340, 100:300] = BGR["red"]
    (detections,) = rig.listen(detections=Detection2DArray)((pixels, None))
    box = detections.detections[0].bbox
    reported = (box.center.position.x, box.center.position.y, box.size_x, box.size_y, box.center.theta)
    assert reported == pytest.approx((200, 320, 200, 40, -outliner.ANGLE), abs=0.001)
    for topic, lacking in [("instance_map", "masks"), ("keypoints_3d", "keypoints")]:
        warning = (
            f"{topic} has a subscriber, but nothing is published there: the model {rig.models['obb']} has no {lacking}"
        )
        rig.peer.until(lambda warning=warning: warning in rig.node.output)
    assert not silent[1] and all(message.header.stamp.sec <= changed_at for message in silent[0])


def test_nothing_is_built_for_a_topic_without_a_subscriber(peer, monkeypatch):
    unpacked = []
    clouds = []
    crop = PackedMasks.crop
    monkeypatch.setattr(PackedMasks, "crop", lambda masks, index: unpacked.append(index) or crop(masks, index))
    monkeypatch.setattr(outputs, "keypoints_message", lambda *_: clouds.append(1) or PointCloud2())
    masks = PackedMasks.from_full(np.ones((1, 4, 4)))
    found = Detections(
        np.ones((1, 4), "f4"),
        np.ones(1, "f4"),
        np.zeros(1, "i4"),
        ["a"],
        packed_masks=masks,
        keypoints=np.ones((1, 2, 3), "f4"),
    )
    publishers = outputs.ResultPublishers(peer, outputs.DETECTIONS_TOPIC, outputs.OPTIONAL_TOPICS)

    def publish():
        result = outputs.FrameResult(None, found, header(0))
        publishers.publish_detections(result)
        publishers.publish_optional(result)

    detections = peer.listen(Detection2DArray, "~/detections")
    peer.until(lambda: publish() or detections)
    assert not unpacked and not clouds
    peer.listen(Image, "~/class_map")
    peer.until(lambda: publish() or unpacked)
    assert not clouds
    peer.listen(PointCloud2, "~/keypoints")
    peer.until(lambda: publish() or clouds)


def test_keypoints_are_placed_in_3d_only_for_a_subscriber(peer, monkeypatch):
    asked = []
    processor = SimpleNamespace(locate=lambda found, _, upright, keypoints: asked.append(keypoints) or found)
    settings = NodeSettings.parse({"depth": "depth"})
    colour = SimpleNamespace(info_topic="")
    locator = Locator(peer, settings, colour, wants_depth=lambda: True, on_outcome=lambda *_: None)
    monkeypatch.setattr(locator.inputs, "gather", lambda *_: None)

    def submit():
        result = outputs.FrameResult(SimpleNamespace(size=(4, 4)), Detections.empty(), header(0))
        locator.submit(result, 0.0, SimpleNamespace(received_at=time.monotonic(), view=None), processor, settings)

    boxes = peer.listen(Detection3DArray, "~/detections_3d")
    peer.until(lambda: submit() or boxes)
    assert not any(asked)
    peer.listen(PointCloud2, "~/keypoints_3d")
    peer.until(lambda: submit() or any(asked))
    locator.close()
