import numpy as np
import pytest

from jsk_dl_perception import Detections, InputError
from jsk_dl_perception.masks import PackedMasks


def blobs(height=37, width=70):
    """Noise in windows of every kind: empty, whole, on each edge, and one word wide or a pixel more."""
    rng = np.random.default_rng(0)
    windows = [(0, 0, 0, 0), (0, 0, width, height), (3, 0, 35, height), (5, 9, 38, 20), (width - 1, 4, width, height)]
    masks = np.zeros((2 * len(windows), height, width), bool)
    for index, (left, top, right, bottom) in enumerate(windows):
        masks[2 * index, top:bottom, left:right] = True
        masks[2 * index + 1, top:bottom, left:right] = rng.random((bottom - top, right - left)) > 0.5
    return masks


def with_masks(masks):
    count = len(masks)
    arrays = np.zeros((count, 4), np.float32), np.zeros(count, np.float32), np.zeros(count, np.int32)
    return Detections(*arrays, ["cup"] * count, packed_masks=PackedMasks.from_full(masks))


def test_a_region_of_a_mask_may_lie_anywhere():
    masks = blobs()
    packed = PackedMasks.from_full(masks)
    for left, top, right, bottom in [(0, 0, 70, 37), (14, 10, 36, 15), (40, 0, 69, 30), (9, 9, 9, 9)]:
        for index, mask in enumerate(masks):
            for step in (1, 4):
                found = packed.region(index, (left, top, right, bottom), step)
                assert np.array_equal(found, mask[top:bottom:step, left:right])


def test_masks_follow_their_detections_through_indexing_and_joining():
    masks = blobs()
    found = with_masks(masks)
    assert found.masks.dtype == bool
    assert np.array_equal(found.masks, masks)
    assert np.array_equal(found[[7, 2]].masks, masks[[7, 2]])
    assert found[:0].masks.shape == (0, 37, 70)
    assert np.array_equal(Detections.concatenate([found[5:], found[:0], found[3]]).masks, masks[[5, 6, 7, 8, 9, 3]])
    assert Detections.empty().masks is None


def test_masks_of_two_frame_sizes_are_not_joined():
    with pytest.raises(InputError, match="frames of different sizes"):
        Detections.concatenate([with_masks(blobs()), with_masks(blobs(height=40))])


def test_the_first_mask_wins_in_the_instance_map():
    masks = blobs()[[7, 5, 9]]
    expected = np.where(masks.any(axis=0), masks.argmax(axis=0), -1)
    packed = PackedMasks.from_full(masks)
    assert np.array_equal(packed.instance_map(), expected)
    assert np.array_equal(packed.instance_map([4, 0, 4]), np.array([4, 0, 4, -1])[expected])


@pytest.mark.parametrize("size", [(37, 70), (1500, 2000)])
def test_rle_is_that_of_pycocotools(size):
    from pycocotools.mask import encode

    masks = blobs(*size)[[0, 2, 4, 6, 7, 8, 9] + [3, 5] * (size[0] < 100)]
    packed = PackedMasks.from_full(masks)
    for index, mask in enumerate(masks):
        expected = encode(np.asfortranarray(mask, np.uint8))
        assert packed.rle(index) == {"size": expected["size"], "counts": expected["counts"].decode()}
