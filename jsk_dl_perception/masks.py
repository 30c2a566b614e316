"""`PackedMasks`: the instance masks of one frame, each cut to a window round its object and packed to bits."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError

Mask = NDArray[np.bool_]
#: In an instance map or a class map, a pixel of no object.
BACKGROUND = -1
#: A row of a window is padded to whole words of this many pixels, since a GPU thread writes one word.
WORD_PIXELS = 32
_WORD_BYTES = WORD_PIXELS // 8


class Rle(TypedDict):
    """A mask in COCO's compressed run-length encoding."""

    #: Height and width.
    size: list[int]
    counts: str


@dataclass(frozen=True, eq=False)
class PackedMasks:
    """One mask for each object. They take one bit for each pixel of their windows, whatever the frame's size."""

    #: Width and height.
    frame_size: tuple[int, int]
    #: [N, 4]: left, top, right and bottom inside the frame, of which the last two are not in the window.
    windows: NDArray[np.int32]
    #: The windows' pixels, row by row, with the leftmost in a byte's lowest bit.
    bits: NDArray[np.uint8]
    #: [N]: the index in `bits` of each window's first byte.
    starts: NDArray[np.int64]

    @classmethod
    def from_bits(
        cls, frame_size: tuple[int, int], windows: NDArray[np.int32], bits: NDArray[np.uint8]
    ) -> "PackedMasks":
        """Return the masks whose windows follow each other in `bits`."""
        sizes = packed_sizes(windows)
        return cls(frame_size, windows, bits, starts=sizes.cumsum() - sizes)

    @classmethod
    def from_crops(cls, frame_size: tuple[int, int], crops: Iterable[tuple[int, int, Mask]]) -> "PackedMasks":
        """Pack masks that are given as the left edge, the top edge and the pixels of a window inside the frame."""
        windows = []
        parts = [np.zeros(0, np.uint8)]
        for left, top, crop in crops:
            height, width = crop.shape
            windows.append((left, top, left + width, top + height))
            packed = np.zeros((height, _row_bytes(width)), np.uint8)
            packed[:, : (width + 7) // 8] = np.packbits(crop, axis=1, bitorder="little")
            parts.append(packed.ravel())
        return cls.from_bits(frame_size, np.array(windows, np.int32).reshape(-1, 4), np.concatenate(parts))

    @classmethod
    def from_full(cls, masks: NDArray[Any]) -> "PackedMasks":
        """Pack masks [N, H, W] that each cover the whole frame."""
        _, height, width = masks.shape
        return cls.from_crops((width, height), (_tight_crop(mask != 0) for mask in masks))

    @classmethod
    def concatenate(cls, parts: Sequence["PackedMasks"]) -> "PackedMasks":
        """Join masks, leaving out the bytes that none uses. Raises InputError if their frames differ in size."""
        if len({part.frame_size for part in parts}) > 1:
            raise InputError("the detections cannot be joined: their masks are of frames of different sizes")
        chunks = [np.zeros(0, np.uint8)]
        for part in parts:
            ends = part.starts + packed_sizes(part.windows)
            chunks += [part.bits[start:end] for start, end in zip(part.starts.tolist(), ends.tolist(), strict=True)]
        windows = np.concatenate([part.windows for part in parts])
        return cls.from_bits(parts[0].frame_size, windows, np.concatenate(chunks))

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: NDArray[Any] | Sequence[int] | slice) -> "PackedMasks":
        """Return the selected masks, which share their bits with these."""
        return replace(self, windows=self.windows[rows], starts=self.starts[rows])

    def window(self, index: int) -> tuple[slice, slice]:
        """Return the rows and the columns of the frame that `crop` covers."""
        left, top, right, bottom = self.windows[index].tolist()
        return slice(top, bottom), slice(left, right)

    def crop(self, index: int) -> Mask:
        """Return one mask's pixels inside its window."""
        left, _, right, _ = self.windows[index].tolist()
        return np.unpackbits(self._packed(index), axis=1, count=right - left, bitorder="little").view(np.bool_)

    def region(self, index: int, rectangle: Sequence[int], row_step: int = 1) -> Mask:
        """Return one mask's pixels in every `row_step`th row of any rectangle of the frame, and unpack no others."""
        left, top, right, bottom = rectangle
        window_left, window_top, window_right, window_bottom = self.windows[index].tolist()
        rows = range(top, bottom, row_step)
        pixels = np.zeros((len(rows), right - left), np.bool_)
        first_row = bisect_left(rows, window_top)
        end_row = bisect_left(rows, window_bottom)
        start = max(left, window_left)
        end = min(right, window_right)
        if start < end and first_row < end_row:
            first_byte, first_bit = divmod(start - window_left, 8)
            packed = self._packed(index)[rows[first_row] - window_top :: row_step][: end_row - first_row, first_byte:]
            unpacked = np.unpackbits(packed, axis=1, count=first_bit + end - start, bitorder="little").view(np.bool_)
            pixels[first_row:end_row, start - left : end - left] = unpacked[:, first_bit:]
        return pixels

    def to_full(self) -> Mask:
        """Return the masks as [N, H, W], at one byte a pixel."""
        width, height = self.frame_size
        masks = np.zeros((len(self), height, width), np.bool_)
        for index, mask in enumerate(masks):
            mask[self.window(index)] = self.crop(index)
        return masks

    def instance_map(self, values: Sequence[int] | None = None) -> NDArray[np.int32]:
        """Return [H, W] with each object's index, or its entry of `values`. Where masks overlap, the first wins."""
        width, height = self.frame_size
        image = np.full((height, width), BACKGROUND, np.int32)
        for index in reversed(range(len(self))):
            np.copyto(image[self.window(index)], index if values is None else values[index], where=self.crop(index))
        return image

    def rle(self, index: int) -> Rle:
        """Return one mask as pycocotools encodes it, without building the whole frame."""
        width, height = self.frame_size
        left, top, _, _ = self.windows[index].tolist()
        # COCO runs down the columns.
        changes = np.diff(self.crop(index).T, axis=1, prepend=False, append=False)
        columns, rows = np.nonzero(changes)
        edges, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
        # A run that ends at the frame's bottom and one that starts at the top of the next column are one run.
        edges = edges[(repeats == 1) & (edges < width * height)]
        return {"size": [height, width], "counts": _compress_runs(np.diff(edges, prepend=0, append=width * height))}

    def _packed(self, index: int) -> NDArray[np.uint8]:
        """Return the bytes of each row of one mask's window."""
        left, top, right, bottom = self.windows[index].tolist()
        height = bottom - top
        row_bytes = _row_bytes(right - left)
        start = int(self.starts[index])
        return self.bits[start : start + height * row_bytes].reshape(height, row_bytes)


def packed_sizes(windows: NDArray[np.int32]) -> NDArray[np.int64]:
    """Return the bytes that the mask in each window [N, 4] takes."""
    sides = (windows[:, 2:] - windows[:, :2]).astype(np.int64)
    return (sides[:, 0] + (WORD_PIXELS - 1)) // WORD_PIXELS * _WORD_BYTES * sides[:, 1]


def _row_bytes(width: int) -> int:
    return (width + WORD_PIXELS - 1) // WORD_PIXELS * _WORD_BYTES


def _tight_crop(mask: Mask) -> tuple[int, int, Mask]:
    """Return the left edge, the top edge and the pixels of the smallest window round a mask."""
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return 0, 0, mask[:0, :0]
    return int(columns[0]), int(rows[0]), mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def _compress_runs(runs: NDArray[np.int64]) -> str:
    """Return COCO's text for run lengths: signed numbers in groups of five bits, the lowest group first."""
    numbers = runs.copy()
    # From the fourth on, a run is stored as its difference from the last run of the same value.
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> np.arange(0, 35, 5)
    # A number ends with the group after which only its sign is left.
    continues = (shifted >> 4 != 0) & (shifted >> 4 != -1)
    is_written = np.ones_like(continues)
    is_written[:, 1:] = continues[:, :-1]
    characters = (shifted & 0x1F) + continues * 0x20 + ord("0")
    return bytes(characters[is_written].astype(np.uint8)).decode()
