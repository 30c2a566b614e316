"""Cutting a frame into overlapping tiles."""

import math
from dataclasses import dataclass
from functools import lru_cache

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.settings import Rectangle

#: Enough for tiles of 640 pixels on the largest frame.
MAX_TILES = 256
# Neighbours share at least one part in this many of a tile's side, so an object up to that size is whole in one.
_PARTS_PER_OVERLAP = 5


@dataclass(frozen=True)
class Crop(Frame):
    """A rectangle of another frame, whose memory it shares.

    The pixels of `whole` must not change while it lives, so an engine may upload it once for all of its crops.
    """

    whole: Frame
    left: int
    top: int

    @classmethod
    def of(cls, whole: Frame, rectangle: Rectangle) -> "Crop":
        """Return a rectangle that lies inside a frame."""
        left, top, right, bottom = rectangle
        return cls(whole.pixels[top:bottom, left:right], whole.layout, whole, left, top)


@lru_cache(maxsize=64)
def tile_views(frame_size: tuple[int, int], tile_size: int) -> tuple[Rectangle, ...]:
    """Return the rectangles that the network sees: the whole frame, and then the tiles, which all have one size.

    There is no tile if `tile_size` is 0 or one would hold the frame. Raises InputError if there would be too many.
    """
    width, height = frame_size
    whole = (0, 0, width, height)
    count = _tile_count(frame_size, tile_size) if tile_size else 1
    if count == 1:
        return (whole,)
    if count > MAX_TILES:
        smallest = next(
            size for size in range(tile_size, max(frame_size)) if _tile_count(frame_size, size) <= MAX_TILES
        )
        raise InputError(
            f"tile_size {tile_size} cuts {width}x{height} pixels into {count} tiles, and the limit is {MAX_TILES}; "
            f"make it {smallest} or more"
        )
    columns = _spans(width, tile_size)
    return whole, *((left, top, right, bottom) for top, bottom in _spans(height, tile_size) for left, right in columns)


def _tile_count(frame_size: tuple[int, int], tile_size: int) -> int:
    return math.prod(_count_along(side, tile_size) for side in frame_size)


def _count_along(side: int, tile_size: int) -> int:
    longest_step = tile_size - tile_size // _PARTS_PER_OVERLAP
    return 1 + math.ceil(max(side - tile_size, 0) / longest_step)


def _spans(side: int, tile_size: int) -> list[tuple[int, int]]:
    """Return the start and the end of each tile along one side, spread evenly from edge to edge."""
    steps = _count_along(side, tile_size) - 1
    if not steps:
        return [(0, side)]
    starts = (index * (side - tile_size) // steps for index in range(steps + 1))
    return [(start, start + tile_size) for start in starts]
