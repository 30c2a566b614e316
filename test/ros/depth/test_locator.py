"""3D boxes through real topics and tf2, from ray-traced scenes."""

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import CameraInfo, CompressedImage
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from support.depth_camera import DepthCamera, camera_info, depth_image, position_error, position_of, transform
from support.depth_codecs import COMPRESSED_FORMATS, RAW_ENCODINGS
from support.detector_node import change_state, next_status, set_parameters
from support.machine import shared
from support.ros import boxes, header_at, labels, track_ids
from support.scenes import BARREL, FISHEYE, Board, Lens, bounding_box, render

PLAIN = Lens()
BOARD = Board((0.8, -0.5, 2.0))
MAX_ERROR = 0.02
SCENE = render(PLAIN, BOARD)
PIXELS, METRES = SCENE
# From a body's axes (forward, left, up) to a camera's (right, down, forward).
OPTICAL = (-0.5, 0.5, -0.5, 0.5)


def test_every_depth_format_gives_the_same_position(peer, outliner):
    peer.run(model=outliner, depth="depth/image")
    camera = DepthCamera(peer)
    info = peer.create_publisher(CameraInfo, "camera_info", 1)
    peer.until(info.get_subscription_count)
    camera.send_until(lambda: camera.results_2d, *SCENE)
    # Once, unstamped, and not kept for latecomers.
    info.publish(camera_info(PLAIN))
    camera.connect(*SCENE)
    for depth_format in [*RAW_ENCODINGS, *COMPRESSED_FORMATS]:
        if depth_format == COMPRESSED_FORMATS[0]:
            peer.destroy_publisher(camera.depth)
            camera.depth = peer.create_publisher(CompressedImage, "depth/image", 10)
            camera.connect(*SCENE, depth_format=depth_format)
        found = camera.locate(*SCENE, depth_format=depth_format)
        assert position_error(found, BOARD.centre) < MAX_ERROR and found.header == found.detections[
            0
        ].header == header_at(camera.now)
        assert found.detections[0].bbox.center.position.z == pytest.approx(2, abs=0.0005)


def test_holes_background_lenses_and_markers(peer, outliner):
    peer.start(*peer.command(model=outliner, track="true"), "-r", "depth:=aligned/image")
    camera = DepthCamera(peer, "aligned/image")
    info = camera.latch("camera_info", camera_info(PLAIN))
    camera.connect(*SCENE)
    left, top, right, bottom = bounding_box(PIXELS).astype(int)
    for value in (0, np.nan, np.inf, 6):
        metres = METRES.copy()
        # 30% of the box.
        metres[top + 23 : bottom - 23, left + 17 : right - 17] = value
        assert position_error(camera.locate(PIXELS, metres, depth_format="32FC1"), BOARD.centre) < MAX_ERROR

    other = Board((-0.5, 0.1, 1.5), colour="blue")
    pixels, metres = render(PLAIN, BOARD, other)
    metres[top:bottom, left:right] = 0
    found = camera.locate(pixels, metres)
    found_2d = camera.wait_for_result(camera.results_2d, found.header)
    assert (labels(found_2d), labels(found), track_ids(found)) == (
        ["red", "blue"],
        ["blue"],
        track_ids(found_2d)[1:],
    ) and all(track_ids(found_2d))
    (box,) = found.detections
    assert position_error(found, other.centre) < MAX_ERROR and box.results[0].pose.pose == box.bbox.center
    assert (box.bbox.size.x, box.bbox.size.y) == pytest.approx(other.size, abs=0.01)
    _, values = next_status(peer, lambda status, _: status.level == DiagnosticStatus.OK, "3D")
    assert values["boxes_without_depth"] == "1"

    markers = peer.listen(MarkerArray, "detector/markers")
    camera.send_until(lambda: markers, pixels, metres)
    clear, cube, caption = markers[0].markers
    assert (clear.action, cube.type, cube.pose, cube.scale) == (Marker.DELETEALL, 1, box.bbox.center, box.bbox.size)
    assert caption.text.split() == ["blue", f"#{box.id}", "0.90"] and caption.pose.position.y < 0.1 - 0.2
    found = camera.locate(PIXELS * 0, METRES)
    assert found.detections == []
    assert peer.until(lambda: markers[-1].markers[0].header == found.header and markers[-1].markers)[1:] == []

    for lens in (BARREL, FISHEYE):
        info.publish(camera_info(lens))
        peer.spin(0.3)
        assert position_error(camera.locate(*render(lens, BOARD)), BOARD.centre) < MAX_ERROR


def test_a_rectified_topic_is_not_undistorted_again(peer, outliner):
    peer.launch("detect.launch.py", model=outliner, device="cpu", image="left/image_rect_color", depth="left/depth")
    camera = DepthCamera(peer, "left/depth", image="left/image_rect_color")
    camera.latch(
        "left/camera_info", camera_info(FISHEYE, p=np.insert(np.reshape(PLAIN.k, (3, 3)), 3, 0, axis=1).ravel())
    )
    assert position_error(camera.connect(*SCENE), BOARD.centre) < MAX_ERROR


@pytest.mark.extended
def test_depth_of_another_size_in_another_frame_with_the_shipped_realsense_file(peer, outliner):
    colour = Lens((1280, 720), 910.0)
    depth = Lens((848, 480), 425.0)
    pole = Board((0.6, 0.2, 2.0), (0.05, 0.5))
    launch = peer.launch("pipeline.launch.py", config="realsense", model=outliner, device="cpu")
    topics = {"image": "/camera/camera/color/image_raw", "node": "realsense/detector"}
    camera = DepthCamera(peer, "/camera/camera/depth/image_rect_raw", **topics)
    scene = render(colour, pole)[0], render(depth, pole, place=(-0.059, 0, 0))[1]

    def assert_logged(reason):
        camera.send_until(lambda: reason in launch.output, *scene, frame_id="depth")
        assert camera.results_3d == []

    assert_logged("no CameraInfo has come on /camera/camera/color/camera_info; set camera_info")
    info = camera.latch("/camera/camera/color/camera_info", camera_info(colour, k=[0.0] * 9))
    assert_logged("K is all zero, so the camera is not calibrated")
    info.publish(camera_info(colour))
    assert_logged("TF does not lead from 'camera' to 'camera_link'")
    camera.publish_static(
        transform("camera_link", "camera", (0, -0.059, 0), OPTICAL), transform("camera_link", "depth", rotation=OPTICAL)
    )
    assert_logged("set depth_camera_info. Such topics: /camera/camera/color/camera_info")
    assert labels(camera.results_2d[-1]) == ["red"]
    camera.latch("/camera/camera/depth/camera_info", camera_info(depth))
    found = camera.connect(*scene, frame_id="depth")
    assert position_error(found, (2, -0.659, -0.2)) < MAX_ERROR and found.header == header_at(camera.now, "camera_link")


def turning_base(seconds, since, speed=1.0):
    """Return the transforms, at 50 Hz around this time, of a base that turns left. It faces along x at `since`."""
    times = np.round(seconds * 50 + np.arange(-25, 25)) / 50
    half_angles = speed * (times - since) / 2
    return [
        transform("odom", "base", (1, 0, 0), (0, 0, np.sin(half), np.cos(half)), time)
        for time, half in zip(times, half_angles, strict=True)
    ]


@pytest.mark.extended
def test_a_turning_camera_is_placed_by_tf_at_the_images_stamp(peer, outliner):
    node = peer.run(model=outliner, depth="depth/image")
    camera = DepthCamera(peer)
    camera.latch("camera_info", camera_info(PLAIN))
    assert camera.connect(*SCENE).header.frame_id == "camera"
    assert not peer.count_subscribers("/tf")
    assert set_parameters(peer, target_frame="odom").successful
    camera.publish_static(transform("base", "camera", (0, 0, 0.5), OPTICAL))
    camera.results_3d.clear()
    header = camera.send(*SCENE)
    assert labels(camera.wait_for_result(camera.results_2d, header)) == ["red"]
    status, _ = next_status(peer, lambda status, _: status.level == DiagnosticStatus.ERROR, "3D")
    assert "TF does not lead from 'camera' to 'odom'" in status.message and status.message in node.output
    assert camera.results_3d == []

    tf = peer.create_publisher(TFMessage, "/tf", 100)
    pole = Board((0.0, 0.1, 2.0), (0.06, 0.4))
    camera.send_until(
        lambda: tf.publish(TFMessage(transforms=turning_base(camera.now + 1, 0))) or camera.results_3d, *SCENE
    )
    for since, after, speed, tf_first in [
        (5000, 0.113, 1, False),
        (5000, 0.347, 1, True),
        # A bag starts again, and TF has other values for the same stamps. Either may go back first.
        (4990, 0.113, 1, False),
        (4990, 0.9, 0.2, True),
        (4990, 0.113, -1, True),
    ]:
        # The depth is taken 40 ms later, in which the pole transforms by more than its width.
        pixels = render(PLAIN, pole, angle=-speed * after)[0]
        metres = render(PLAIN, pole, angle=-speed * (after + 0.04))[1]
        transforms = TFMessage(transforms=turning_base(since + after, since, speed)[20 if after == 0.347 else 0 :])
        if tf_first:
            tf.publish(transforms)
            peer.spin(0.3)
        camera.results_3d.clear()
        camera.results_2d.clear()
        header = camera.send(pixels, metres, since + after, lag=0.04)
        camera.wait_for_result(camera.results_2d, header)
        if not tf_first:
            assert camera.results_3d == []
            tf.publish(transforms)
        assert position_error(camera.wait_for_result(camera.results_3d, header), (3, 0, 0.4)) < MAX_ERROR


@pytest.mark.extended
def test_each_image_gets_its_own_depth_however_they_come(peer, outliner):
    node = peer.run(model=outliner, depth="depth/image")
    camera = DepthCamera(peer)
    camera.latch("camera_info", camera_info(PLAIN))
    camera.connect(*SCENE)

    def send_wall(metres, seconds):
        camera.depth.publish(depth_image(np.full((48, 64), metres, "f4"), seconds))

    def distance(header):
        found = camera.wait_for_result(camera.results_3d, header)
        camera.results_3d.clear()
        return round(position_of(found.detections[0].bbox.center)[2], 3)

    for step in range(5):
        send_wall(1 + step, 2000 + step / 30)
    assert distance(camera.send(PIXELS, None, 2000.07)) == 3
    header = camera.send(PIXELS, None, 2001)
    camera.wait_for_result(camera.results_2d, header)
    send_wall(7, 2001)
    assert distance(header) == 7
    # The last frame, whose depth is a little older.
    send_wall(8, 2001.98)
    assert distance(camera.send(PIXELS, None, 2002)) == 8

    # After a rewind the depth of the first run is not used, though its stamp is the same.
    header = camera.send(PIXELS, None, 2001)
    peer.spin(0.2)
    send_wall(9, 2001)
    assert distance(header) == 9
    send_wall(4, 0)
    assert distance(camera.send(PIXELS, None, 0)) == 4
    peer.spin(0.7)
    camera.send(PIXELS, None, 0)
    peer.until(lambda: "no depth image has come on" in node.output)
    camera.send_until(lambda: "s later; depth_tolerance is 0.05" in node.output, PIXELS, METRES[::8, ::8], lag=0.2)
    camera.send_until(lambda: "set depth_camera_info" in node.output, PIXELS, METRES[::8, ::8], frame_id="elsewhere")
    peer.destroy_publisher(camera.depth)
    peer.until(lambda: f"nothing publishes {peer.get_namespace()}/depth/image; image topics" in node.output)
    assert camera.results_3d == []


@pytest.mark.extended
def test_bad_depth_calibration_and_tf_are_named_and_outlived(peer, outliner):
    node = peer.run(model=outliner, depth="depth/image", target_frame="base")
    camera = DepthCamera(peer)
    info = camera.latch("camera_info", camera_info(PLAIN))
    tf = peer.create_publisher(TFMessage, "/tf", 10)
    static = camera.publish_static(transform("base", "camera"))
    camera.connect(*SCENE)
    peer.until(tf.get_subscription_count)
    nonsense = [
        transform("", ""),
        transform("a", "a"),
        transform("a", "b", [np.nan] * 3),
        transform("a", "c", rotation=[0] * 4),
    ]
    nonsense += [transform("d", "e", seconds=-5), transform("e", "d", seconds=2**31 - 1)]
    tf.publish(TFMessage(transforms=nonsense))
    static.publish(TFMessage(transforms=[*nonsense, transform("base", "camera")]))
    assert position_error(camera.locate(*SCENE), BOARD.centre) < MAX_ERROR

    def assert_refused(reason):
        camera.results_3d.clear()
        assert labels(camera.wait_for_result(camera.results_2d, camera.send(PIXELS, None, camera.now))) == ["red"]
        next_status(peer, lambda status, _: reason in status.message, "3D")
        assert camera.results_3d == []

    for changes, reason in [({"encoding": "bgr8"}, "'bgr8' is no depth image"), ({"height": 999}, "bytes")]:
        camera.now += 1
        message = depth_image(METRES, camera.now)
        for field, value in changes.items():
            setattr(message, field, value)
        camera.depth.publish(message)
        assert_refused(reason)
    info.publish(camera_info(BARREL, distortion_model="other"))
    peer.spin(0.3)
    camera.now += 1
    camera.depth.publish(depth_image(METRES, camera.now))
    assert_refused("'other' with 5 numbers is not known")
    info.publish(camera_info(PLAIN))
    for transition in ("deactivate", "cleanup", "configure", "activate"):
        assert change_state(peer, transition)[0]
    assert position_error(camera.connect(*SCENE), BOARD.centre) < MAX_ERROR
    assert node.stop() == 0 and "Traceback" not in node.output


def test_a_real_motorcycle_is_at_the_depth_of_its_own_pixels(peer):
    from skimage.data import stereo_motorcycle

    photo, _, disparity = stereo_motorcycle()
    focal_length = 994.978
    metres = np.where(np.isfinite(disparity), focal_length * 0.193001 / (disparity + 31.086), np.nan).astype("f4")
    model = shared("models/onnx/yolox_nano.onnx")
    peer.run(model=model, label_names="coco", classes="motorcycle", depth="depth/image")
    camera = DepthCamera(peer)
    k = np.array([focal_length, 0, 311.193, 0, focal_length, 254.877, 0, 0, 1])
    camera.latch("camera_info", CameraInfo(width=741, height=500, k=k))
    found = camera.connect(photo[..., ::-1], metres, depth_format="32FC1")
    left, top, right, bottom = map(round, boxes(camera.wait_for_result(camera.results_2d, found.header))[0])

    # Its own pixels are those that stand clear of the floor's plane, and in front of the bench and the shelves.
    grid = np.dstack([*np.indices(metres.shape), np.ones(metres.shape)])
    known = np.isfinite(disparity)
    floor = np.linalg.lstsq(grid[460:][known[460:]], disparity[460:][known[460:]], rcond=None)[0]
    own = known & (disparity > grid @ floor + 2) & (metres < 3)
    inside = np.s_[top:bottom, left:right]
    own_median = np.median(metres[own])
    others_median = np.nanmedian(metres[inside][~own[inside]])
    z = found.detections[0].bbox.center.position.z
    whole = np.nanmedian(metres[inside])
    print(f"measured: {z:.3f} m; own {own_median:.3f}, rest of the box {others_median:.3f}, whole box {whole:.3f}")
    assert labels(found) == ["motorcycle"] and abs(z - own_median) < 0.03 and others_median - z > 1
