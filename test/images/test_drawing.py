import tracemalloc

import cv2
import numpy as np
import pytest

from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.images.drawing import class_colour, draw_detections, has_font_for, text_mask
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.skeletons import skeleton
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.oriented_boxes import enclosing_boxes

PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_KEYPOINTS = ["nose", *(f"{side}_{part}" for part in PAIRED_PARTS for side in ("left", "right"))]


def drawn(size, *boxes, ids=None, name="cup", score=0.5):
    """Return a grey frame with these boxes drawn on it. Each has the next class."""
    count = len(boxes)
    found = Detections(
        boxes=np.float32(boxes).reshape(-1, 4),
        scores=np.full(count, score, np.float32),
        class_ids=np.arange(count),
        labels=[name] * count,
        track_ids=None if ids is None else np.array(ids),
    )
    width, height = size
    return draw_detections(Frame(np.full((height, width, 1), 128, np.uint8), "mono8"), found)


def shows(picture, word, height, class_id=0):
    """Return whether all of the word is there, black on its class's colour."""
    wanted = np.uint8((255 - text_mask(word, height)[..., None]) / 255 * class_colour(class_id))
    return cv2.matchTemplate(picture, wanted, cv2.TM_SQDIFF).min() < 20 * wanted.size


@pytest.mark.parametrize(("size", "height"), [((64, 48), 14), ((640, 480), 18), ((480, 1280), 26), ((1920, 1080), 48)])
@pytest.mark.parametrize("corner", [0, 1])
def test_name_track_and_score_are_whole_at_any_size_and_place(size, height, corner):
    box = np.add((0, 0, 9, 9), corner * (np.tile(size, 2) - 9))
    picture = drawn(size, box, ids=[12])
    assert picture.shape == (*size[::-1], 3)
    assert [shows(picture, word, height) for word in ("cup", "#12", "0.50", "#47")] == [True, True, True, False]


def test_captions_do_not_cover_each_other():
    picture = drawn((640, 480), *([100 + step, 100, 300, 300] for step in range(4)), ids=[1, 2, 3, 4])
    assert all(shows(picture, f"#{number + 1}", 18, number) for number in range(4))


def test_a_class_keeps_its_colour_whatever_its_track_and_score():
    first = drawn((99, 99), (9, 9, 90, 90), ids=[1])
    second = drawn((99, 99), (9, 9, 90, 90), ids=[NO_TRACK], score=0.9)
    assert tuple(first[90, 50]) == tuple(second[90, 50]) == class_colour(0)
    assert len({class_colour(class_id) for class_id in range(80)}) == 80


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (5000, 2)])
def test_a_frame_too_small_for_a_caption_still_shows_its_box(size):
    assert (drawn(size, (0, 0, *size)) != 128).any() and (drawn(size) == 128).all()


def test_a_name_beyond_ascii_is_written_where_there_is_a_font():
    if not has_font_for("Größe"):
        pytest.skip("needs fontconfig and a font")
    assert shows(drawn((640, 480), (99, 99, 200, 200), name="Größe"), "Größe", 18)
    assert (text_mask("ö", 18) != text_mask("ü", 18)).any()


def test_a_name_that_no_font_has_is_given_by_its_number():
    name = "\U0010fffd"
    assert not has_font_for(name) and shows(drawn((640, 480), (99, 99, 200, 200), name=name), "class 0", 18)


def one_object(box=(20, 60, 280, 280), **arrays):
    return Detections(np.float32([box]), np.float32([0.5]), np.int32([0]), ["cup"], **arrays)


def on_grey(found, size=(300, 300), **options):
    return draw_detections(Frame(np.full((*size[::-1], 3), 128, np.uint8), "bgr8"), found, **options)


def test_a_mask_is_translucent_and_its_hole_is_left_alone():
    rows, columns = np.indices((300, 300))
    radius = np.hypot(columns - 150, rows - 170)
    picture = on_grey(one_object(packed_masks=PackedMasks.from_full(((radius > 40) & (radius < 90))[None])))
    tint = 0.55 * 128 + 0.45 * np.array(class_colour(0))
    assert np.abs(picture[(radius > 42) & (radius < 88)] - tint).max() <= 1
    assert (picture[(radius < 39) | ((radius > 91) & (radius < 100))] == 128).all()


def test_an_empty_mask_leaves_the_box_as_it_is():
    empty = PackedMasks.from_full(np.zeros((1, 300, 300), bool))
    assert (on_grey(one_object(packed_masks=empty)) == on_grey(one_object())).all()


def test_many_masks_on_a_large_frame_take_little_memory():
    crops = [(30 * index, 15 * index, np.ones((200, 200), bool)) for index in range(100)]
    masks = PackedMasks.from_crops((3840, 2160), crops)
    found = Detections(np.float32(masks.windows), np.ones(100, "f4"), np.arange(100), ["cup"] * 100, packed_masks=masks)
    frame = Frame(np.zeros((2160, 3840, 3), np.uint8), "bgr8")
    tracemalloc.start()
    draw_detections(frame, found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * frame.pixels.nbytes


def test_limbs_join_cocos_keypoints_that_are_seen():
    keypoints = np.zeros((1, 17, 3), np.float32)
    # The left shoulder, elbow and wrist, and a right wrist that is not a number.
    keypoints[0, [5, 7, 9, 10]] = (100, 100, 0.9), (200, 100, 0.9), (200, 200, 0.3), (np.nan, np.nan, 1)
    person = on_grey(one_object(keypoints=keypoints), keypoint_names=COCO_KEYPOINTS)
    other = on_grey(one_object(keypoints=keypoints), keypoint_names=[str(index) for index in range(17)])
    assert tuple(person[100, 150]) == class_colour(0) and (other[100, 150] == 128).all()
    for picture in (person, other):
        assert (picture[100, [100, 200]] == 255).all() and (picture[110:210, 190:210] == 128).all()


def test_the_skeleton_is_cocos():
    # As COCO's annotation files list it, counting from 1.
    starts = [16, 14, 17, 15, 12, 6, 7, 6, 6, 7, 8, 9, 2, 1, 1, 2, 3, 4, 5]
    ends = [14, 12, 15, 13, 13, 12, 13, 7, 8, 9, 10, 11, 3, 2, 3, 4, 5, 6, 7]
    numbered = np.repeat(np.arange(1, 18)[:, None], 3, axis=1)
    limbs = skeleton(numbered, COCO_KEYPOINTS).limbs[..., 0].tolist()
    assert sorted(map(sorted, limbs)) == sorted(map(sorted, zip(starts, ends, strict=True)))


def test_a_rotated_box_takes_the_place_of_the_upright_one():
    # It runs from the top left to the bottom right.
    oriented = np.float32([[150, 150, 200, 20 * 2**0.5, np.pi / 4]])
    (box,) = enclosing_boxes(oriented)
    picture = on_grey(one_object(box, oriented_boxes=oriented))
    assert tuple(picture[190, 210]) == tuple(picture[210, 190]) == class_colour(0)
    assert (picture[160:240, 60:130] == 128).all() and shows(picture, "cup", 14)
