"""Ids while the camera moves, from its images and from its poses."""

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections, Tracker
from jsk_dl_perception.tracking.image_motion import ImageMotion
from support.moving_camera import Robot, crop_boxes, looking, pan_offset
from support.scenes import Lens
from support.tabletop import Cylinder

NO_BOXES = np.zeros((0, 4))
SMALL = Lens((320, 240), 250.0)
LENSES = [
    SMALL,
    Lens((320, 240), 250.0, (-0.3, 0.09, 0.002, -0.003, 0.0)),
    Lens((320, 240), 200.0, (0.03, -0.01, 0.002, 0.0), "equidistant"),
]


def texture(width, height=480):
    """Return blotches of every size, as a cluttered room has."""
    generator = np.random.default_rng(0)
    layers = [generator.integers(0, 85, (height // side, width // side, 3), np.uint8) for side in (6, 20, 60)]
    return sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)


def ids_of(tracker, boxes, pixels, seconds):
    count = len(boxes)
    found = Detections(np.float32(boxes), np.full(count, 0.9, "f4"), np.zeros(count, "i4"), ["cup"] * count)
    return tracker.update(found, pixels, seconds).track_ids.tolist()


@pytest.mark.parametrize("step", [0, 12, 48, 150])
def test_like_objects_keep_their_ids_as_the_camera_pans_away_and_back(step):
    room = texture(1100)
    boxes = np.float32([[left, 200, left + 30, 260] for left in range(60, 1050, 48)])
    for left, top, right, bottom in boxes.astype(int):
        room[top:bottom, left:right] = 255
    tracker = Tracker(track_timeout=5)
    pairs = set()
    for frame in range(45):
        left = pan_offset(frame, step, 450)
        cut, visible = crop_boxes(boxes, left, 640)
        ids = ids_of(tracker, cut[visible], room[:, left : left + 640], frame / 10)
        pairs |= set(zip(np.flatnonzero(visible), ids, strict=True))
    objects, ids = zip(*pairs, strict=True)
    assert len(pairs) == len(set(objects)) == len(set(ids))


@pytest.mark.parametrize("rotation", [(0, 0.02, 0), (0, 0.15, 0), (0.1, 0, 0), (0, 0, 0.08), (0.05, -0.1, 0.03)])
def test_the_turn_of_a_wide_camera_is_found_out_to_the_edges(rotation):
    before = texture(640)
    intrinsics = np.array([[400, 0, 320], [0, 400, 240], [0, 0, 1]])
    true = intrinsics @ cv2.Rodrigues(np.float64(rotation))[0] @ np.linalg.inv(intrinsics)
    motion = ImageMotion()
    motion.skip(before, NO_BOXES)
    found = motion.estimate(cv2.warpPerspective(before, true, (640, 480)), NO_BOXES)
    points = np.float64([[(100, 240), (320, 240), (540, 240), (320, 80)]])
    assert np.abs(cv2.perspectiveTransform(points, found) - cv2.perspectiveTransform(points, true)).max() < 4


def test_a_still_camera_is_not_moved_by_noise_or_by_what_passes_before_it(monkeypatch):
    monkeypatch.delattr(cv2, "calcOpticalFlowPyrLK")
    room = texture(640)
    generator = np.random.default_rng(0)
    motion = ImageMotion()
    for left in range(0, 200, 20):
        pixels = cv2.add(room, generator.integers(0, 6, room.shape, np.uint8))
        pixels[100:, left : left + 350] = room[:380, :350][::-1]
        assert motion.estimate(pixels, np.float64([[left, 100, left + 350, 480]])) is None


def test_frames_that_have_nothing_in_common_give_no_motion():
    room = texture(640)
    motion = ImageMotion()
    frames = [room, room[::-1], np.zeros_like(room), room, np.full_like(room, 255), room[:, ::-1], room]
    assert [motion.estimate(pixels, NO_BOXES) for pixels in frames] == [None] * 7


@pytest.mark.parametrize("shape", [(1, 1), (2, 5000), (70, 64), (4000, 70)])
def test_frames_of_any_shape_are_tracked(shape):
    tracker = Tracker()
    generator = np.random.default_rng(0)
    for frame in range(3):
        assert ids_of(tracker, [[0, 0, 1, 1]], generator.integers(0, 255, shape, np.uint8), frame) == [1]


@pytest.mark.parametrize("lens", LENSES)
@pytest.mark.parametrize("steps", [1, 5])
def test_two_like_cups_keep_their_ids_as_the_camera_moves_by_their_distance(lens, steps):
    cups = [Cylinder((0.6, y, 0), 0.035, 0.1) for y in (0, 0.12)]
    robot = Robot(lens)
    for step in range(steps + 1):
        ids, _ = robot.see(0.5 * step / steps, looking((0, 0.12 * step / steps, 0.3), 0, 0.4), *cups)
        assert ids == {0: 1, 1: 2}


@pytest.mark.parametrize("lens", LENSES)
def test_objects_keep_their_ids_while_the_base_drives_and_the_head_looks_behind_it(lens):
    cups = [Cylinder((1, y, 0), 0.04, 0.12) for y in (-0.15, 0, 0.15)]
    robot = Robot(lens)
    seen = []
    for step, yaw in enumerate([0, 0, 0.3, 0.55, 0.7, 1.5, 3, 3, 1.5, 0.7, 0.5, 0.3, 0]):
        ids, _ = robot.see(step / 7, looking((0.02 * step, 0.015 * step, 0.3), yaw, 0.3), *cups)
        assert ids == {index: index + 1 for index in ids}
        seen.append(len(ids))
    assert (seen[0], seen[6], seen[-1]) == (3, 0, 3)


def test_a_walker_is_expected_further_on_after_the_head_has_looked_away():
    robot = Robot(SMALL)
    for step in range(22):
        yaw = 2.5 if 8 <= step < 21 else 0
        ids, _ = robot.see(step / 10, looking((0, 0, 1), yaw), Cylinder((4, step / 10 - 1, 0), 0.2, 1.7))
    assert ids == {0: 1}


@pytest.mark.parametrize(("back_at", "scale", "expected"), [(1.9, 1, 1), (2.2, 1, 2), (1, 2, 2)])
def test_what_comes_back_too_late_or_at_another_distance_is_a_new_object(back_at, scale, expected):
    def pole(scale):
        return Cylinder((2 * scale, 0, -0.3 * scale), 0.1 * scale, 0.6 * scale)

    robot = Robot(SMALL)
    for seconds, yaw in ((0, 0), (0.1, 0), (0.5, 2)):
        robot.see(seconds, looking((0, 0, 0), yaw), pole(1), ground=None)
    assert robot.see(back_at, looking((0, 0, 0), 0), pole(scale), ground=None)[0] == {0: expected}
