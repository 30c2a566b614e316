import cv2
import numpy as np
import pytest

from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.images.drawing import class_colour, draw_detections, has_font_for, text_mask
from jsk_dl_perception.images.encodings import Frame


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
