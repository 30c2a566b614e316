"""Tracks of a moving camera, their states and frames, upright boxes and points, through real topics and tf2."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nav_msgs.msg import Odometry
from sensor_msgs.msg import Image, PointCloud2
from sensor_msgs_py.point_cloud2 import read_points
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from jsk_dl_perception.ros.depth import colour_camera
from jsk_dl_perception.ros.depth.inputs import DepthSynchronizer
from jsk_dl_perception.ros.depth.transforms import StampedFrameId
from jsk_dl_perception.ros.inputs.executor import InputExecutor
from jsk_dl_perception.ros.messages import RawMessage
from jsk_dl_perception.settings import DepthSettings
from support.depth_camera import DepthCamera, camera_info, position_of, transform
from support.detector_node import set_parameters
from support.moving_camera import looking
from support.ros import track_ids
from support.scenes import Lens
from support.tabletop import Box, Cylinder, Viewpoint, trace

LENS = Lens()
CUPS = [Cylinder((0.6, 0, 0), 0.035, 0.1), Cylinder((0.6, 0.12, 0), 0.035, 0.1, "green")]
AT_CUPS = looking((0, 0, 0.3), 0, 0.4)


class Head(DepthCamera):
    """A camera whose base stands wherever the camera is. `odom` is fixed."""

    def __init__(self, peer):
        super().__init__(peer)
        self.latch("camera_info", camera_info(LENS))
        self.tf = peer.create_publisher(TFMessage, "/tf", 100)
        peer.until(self.tf.get_subscription_count)

    def publish_pose(self, eye, seconds):
        base = transform("odom", "base_link", (*eye.position[:2], 0), seconds=seconds)
        camera = transform("base_link", "camera", (0, 0, eye.position[2]), eye.quaternion, seconds)
        self.tf.publish(TFMessage(transforms=[base, camera]))

    def show(self, step, eye, *solids, wait_for=None):
        """Send a frame so many seconds after the last, with its TF before it, and return its result."""
        image = trace(LENS, eye, *solids, noise=0.002)
        self.publish_pose(eye, self.now + step)
        header = self.send(image.pixels, image.metres, self.now + step)
        return self.wait_for_result(self.results_3d if wait_for is None else wait_for, header)

    def start(self, eye, results):
        """Send empty frames until results come."""

        def has_result():
            self.publish_pose(eye, self.now + 1)
            return results

        image = trace(LENS, eye)
        self.send_until(has_result, image.pixels, image.metres)
        self.now += 10


@pytest.mark.parametrize("target_frame", ["odom", "base_link"])
def test_cups_keep_their_ids_as_the_camera_moves_and_looks_away(peer, outliner, target_frame):
    names = "[cup, cup, cup]"
    peer.run(model=outliner, label_names=names, depth="depth/image", track="true", target_frame=target_frame)
    head = Head(peer)
    head.start(AT_CUPS, head.results_3d)
    assert track_ids(head.show(1, AT_CUPS, *CUPS)) == ["1", "2"]
    for y, yaw, expected in ((0.12, 0, ["1", "2"]), (0.12, 2, []), (0.05, -2, []), (0, 0.1, ["1", "2"])):
        found = head.show(0.5, looking((0, y, 0.3), yaw, 0.4), *CUPS)
        assert track_ids(found) == track_ids(head.wait_for_result(head.results_2d, found.header)) == expected


@pytest.mark.extended
def test_without_depth_tf_gives_the_rotation_even_if_it_lags(peer, outliner):
    peer.run(model=outliner, label_names="[cup, cup, cup]")
    peer.until(lambda: "detector" in peer.get_node_names())
    assert set_parameters(peer, track=True, target_frame="odom").successful
    head = Head(peer)
    head.start(AT_CUPS, head.results_2d)
    # The camera turns by the angle between the cups from each frame to the next, and TF is 20 ms behind.
    results = []
    for step in range(-1, 4):
        head.now += 0.1
        for lag in (0.04, 0.02):
            head.publish_pose(looking((0, 0, 0.3), 2 * (step / 10 - lag) - 0.2, 0.4), head.now - lag)
        peer.spin(0.1)
        image = trace(LENS, looking((0, 0, 0.3), step / 5 - 0.2, 0.4), *CUPS)
        results.append(track_ids(head.wait_for_result(head.results_2d, head.send(image.pixels, None, head.now))))
    assert results[1:] == [["1", "2"]] * 4


def test_tf_that_comes_just_after_its_images_is_waited_for_again_after_an_outage(peer, monkeypatch, request):
    monkeypatch.setattr(colour_camera, "_MAX_WAIT_SECONDS", 1)
    executor = peer._test_executor = InputExecutor(peer.context)
    executor.add_node(peer)
    colour = colour_camera.ColourCamera(peer, DepthSettings(), lambda: True, lambda: None)
    request.addfinalizer(colour.close)
    colour.update_subscriptions(DepthSettings(target_frame="odom"))
    executor.start()
    request.addfinalizer(executor.stop)
    head = Head(peer)

    def viewpoint_when_tf_follows(seconds):
        with ThreadPoolExecutor() as pool:
            found = pool.submit(colour.await_viewpoint, StampedFrameId("camera", seconds * 10**9), LENS.size)
            peer.spin(0.1)
            head.publish_pose(AT_CUPS, seconds)
            peer.spin(0.1)
            peer.until(found.done)
        return found.result()

    peer.spin(0.3)
    assert colour.await_viewpoint(StampedFrameId("camera", 10**9), LENS.size) is None
    assert viewpoint_when_tf_follows(2) is None
    assert viewpoint_when_tf_follows(3).pose.translation == pytest.approx(AT_CUPS.position)


def test_depth_that_is_nearer_in_time_replaces_what_was_prepared():
    synchronizer = DepthSynchronizer()
    synchronizer.add_depth(RawMessage(bytes(20), Image, received_at=9.97))
    match = synchronizer.start_matching(stamp=0, received_at=10.0)
    earlier = match.nearest
    synchronizer.keep_view(match, earlier, "view")
    assert match.view == "view"
    synchronizer.add_depth(RawMessage(bytes(20), Image, received_at=10.001))
    synchronizer.keep_view(match, earlier, "view")
    assert match.view is None


@pytest.mark.extended
def test_a_walkers_state_frame_and_arrow(peer, outliner):
    peer.run(model=outliner, depth="depth/image", track="true", target_frame="odom", publish_tf="true", lazy="true")
    states = peer.listen(Odometry, "detector/track_states")
    markers = peer.listen(MarkerArray, "detector/markers")
    head = Head(peer)
    frames = peer.listen(TFMessage, "/tf")
    head.start(AT_CUPS, markers)
    for step in range(11):
        person = Cylinder((3, step / 10 - 0.5, 0), 0.2, 1.7)
        found = head.show(0.1, looking((0.04 * step, 0, 1), 0.04 * step - 0.2), person)
    state = head.wait_for_result(states, found.header)
    (detection,) = found.detections
    assert state.header == found.header and len(states) == 11
    assert state.child_frame_id == f"{peer.get_namespace()[1:]}/detector/track_{detection.id}"
    assert position_of(state.pose.pose) == pytest.approx(position_of(detection.bbox.center), abs=0.03)
    velocity = state.twist.twist.linear
    assert [velocity.x, velocity.y, velocity.z] == pytest.approx([0, 1, 0], abs=0.08)
    for covariance in (state.pose.covariance, state.twist.covariance):
        variances = covariance.reshape(6, 6).diagonal()
        assert (variances[:3] > 0).all() and (variances[:3] < 0.1**2).all() and (variances[3:] > 100).all()

    def last_of(messages, is_wanted):
        return peer.until(lambda: [each for each in messages() if each.header == found.header and is_wanted(each)])[0]

    frame = last_of(lambda: (x for each in frames for x in each.transforms), lambda x: "track" in x.child_frame_id)
    place = frame.transform.translation
    assert (frame.child_frame_id, [place.x, place.y, place.z]) == (state.child_frame_id, position_of(state.pose.pose))
    arrow = last_of(lambda: markers[-1].markers, lambda marker: marker.ns == "velocities")
    assert arrow.type == Marker.ARROW
    assert position_of(arrow.pose) == position_of(state.pose.pose) and arrow.points[1].y == velocity.y


def test_upright_boxes_points_and_the_range_of_depths(peer, outliner):
    peer.run(model=outliner, depth="depth/image", target_frame="odom", box_3d="upright")
    clouds = peer.listen(PointCloud2, "detector/points")
    head = Head(peer)
    eye = Viewpoint.above((0, 0, 0), 0.8, 45)
    solids = [Cylinder((-0.15, 0.1, 0), 0.033, 0.12), Box((0.25, -0.1, 0), (0.15, 0.08, 0.06), 30, "blue")]
    head.start(eye, clouds)
    found = head.show(1, eye, *solids)
    points = read_points(head.wait_for_result(clouds, found.header))
    for index, (solid, detection) in enumerate(zip(solids, found.detections, strict=True)):
        size = detection.bbox.size
        assert position_of(detection.bbox.center) == pytest.approx(solid.centre, abs=0.01)
        assert [max(size.x, size.y), min(size.x, size.y), size.z] == pytest.approx(solid.size, abs=0.015)
        own = points[points["instance"] == index]
        assert len(own) > 0.8 * trace(LENS, eye, *solids).mask(index).sum()
        assert np.hypot(own["x"] - solid.base[0], own["y"] - solid.base[1]).max() < 0.1 and own["z"].min() > 0
        assert (own["rgb"].view(np.uint32) == (0xFF0000, 0x0000FF)[index]).mean() > 0.98

    for limits, kept in (({"max_depth": 0.8}, "red"), ({"max_depth": "", "min_depth": 0.8}, "blue")):
        assert set_parameters(peer, **limits).successful
        assert [each.results[0].hypothesis.class_id for each in head.show(1, eye, *solids).detections] == [kept]
    assert "max_depth must be more than 0.8" in set_parameters(peer, max_depth=0.5).reason
    assert "needs a target_frame" in set_parameters(peer, target_frame="").reason
