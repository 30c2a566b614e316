from dataclasses import replace

import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError

FOUND = Detections(
    boxes=np.arange(12, dtype="f4").reshape(3, 4),
    scores=np.float32([0.9, 0.5, 0.85]),
    class_ids=np.int32([0, 1, 2]),
    labels=["cup", "dog", "cat"],
    track_ids=np.int64([7, -1, 9]),
    extras={"angle": np.float32([0.1, 0.2, 0.3])},
)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (FOUND.scores > 0.8, [0, 2]),
        ([False, True, False], [1]),
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        (np.array([2, 0, 2]), [2, 0, 2]),
        ([1], [1]),
        ([], []),
        (FOUND.scores > 1, []),
        (1, [1]),
        (np.int64(-1), [2]),
    ],
)
def test_an_index_selects_the_same_rows_of_every_array(index, rows):
    chosen = FOUND[index]
    assert chosen.labels == [FOUND.labels[row] for row in rows]
    for name in ("boxes", "scores", "class_ids", "track_ids"):
        np.testing.assert_array_equal(getattr(chosen, name), getattr(FOUND, name)[rows], strict=True)
    np.testing.assert_array_equal(chosen.extras["angle"], FOUND.extras["angle"][rows], strict=True)
    assert chosen.centres_3d is None


@pytest.mark.parametrize("index", [3, [True, False], [0, 5], "boxes"])
def test_a_bad_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        FOUND[index]


def test_iterating_gives_one_detection_at_a_time():
    assert [each.labels for each in FOUND] == [["cup"], ["dog"], ["cat"]]


def test_joined_detections_keep_their_order_and_arrays():
    joined = Detections.concatenate([FOUND[2:], Detections.empty(), FOUND[:2]])
    assert joined.labels == ["cat", "cup", "dog"]
    assert joined.track_ids.tolist() == [9, 7, -1]
    np.testing.assert_array_equal(joined.boxes, FOUND.boxes[[2, 0, 1]], strict=True)
    np.testing.assert_array_equal(joined.extras["angle"], FOUND.extras["angle"][[2, 0, 1]])
    assert Detections.concatenate([]).boxes.shape == (0, 4)


@pytest.mark.parametrize(("change", "name"), [({"track_ids": None}, "track_ids"), ({"extras": {}}, "angle")])
def test_joining_never_drops_an_array(change, name):
    with pytest.raises(InputError, match=f"only some of them have {name}"):
        Detections.concatenate([FOUND, replace(FOUND, **change)])
