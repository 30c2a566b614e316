"""Where the tiles of a frame lie."""

import re

import numpy as np
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.images.tiles import MAX_TILES, tile_views


@pytest.mark.parametrize(
    ("size", "tile_size", "count"),
    [((3840, 2160), 640, 32), ((1280, 720), 1000, 2), ((641, 479), 640, 2), ((9, 4), 3, 6), ((8192, 8192), 640, 256)],
)
def test_tiles_have_one_size_reach_every_edge_and_overlap_by_a_fifth(size, tile_size, count):
    whole, *tiles = tile_views(size, tile_size)
    assert (whole, len(set(tiles))) == ((0, 0, *size), count)
    for axis, side in enumerate(size):
        starts, ends = np.unique(np.array(tiles)[:, axis::2], axis=0).T
        assert (starts[0], ends[-1]) == (0, side)
        assert set(ends - starts) == {min(tile_size, side)}
        assert (ends[:-1] - starts[1:] >= tile_size // 5).all()


@pytest.mark.parametrize("tile_size", [0, 640, 16384])
def test_a_frame_that_needs_no_tile_is_one_view(tile_size):
    assert tile_views((640, 480), tile_size) == ((0, 0, 640, 480),)


@pytest.mark.parametrize("size", [(3840, 2160), (16384, 1), (16384, 4096)])
def test_too_many_tiles_are_refused_with_the_smallest_size_that_will_do(size):
    with pytest.raises(InputError, match=f"the limit is {MAX_TILES}") as caught:
        tile_views(size, 1)
    smallest = int(re.search(r"make it (\d+) or more", str(caught.value))[1])
    assert len(tile_views(size, smallest)) <= 1 + MAX_TILES
    with pytest.raises(InputError):
        tile_views(size, smallest - 1)
