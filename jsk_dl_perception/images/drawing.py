"""Drawing detections on a frame: a box and a caption for each, with its mask and its skeleton if it has them."""

import colorsys
import math
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.images.encodings import Frame, Pixels, to_colour
from jsk_dl_perception.images.skeletons import skeleton
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.oriented_boxes import corners

# The height of a line of text: the least that can be read, and its share of a frame that is shown whole on a screen.
_MIN_LINE_HEIGHT = 14
_LINE_HEIGHT_SHARE = 1 / 30
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_MASK_OPACITY = 0.45
# OpenCV draws with 32-bit integers, of which some bits are a fraction.
_MAX_COORDINATE = 32_000
_GOLDEN_RATIO = 0.618034
_ASCII_FONT = cv2.FONT_HERSHEY_SIMPLEX
# A size that no bitmap font has.
_UNUSUAL_FONT_SIZE = 101


def draw_detections(
    frame: Frame, found: Detections, scores: bool = True, keypoint_names: Sequence[str] | None = None
) -> Pixels:
    """Return a bgr8 copy of the frame with the detections on it.

    Without `scores`, the captions leave those out. Without `keypoint_names`, keypoints get no limbs.
    """
    picture = to_colour(frame, "bgr").copy()
    line_height = max(_MIN_LINE_HEIGHT, round(_LINE_HEIGHT_SHARE * math.sqrt(math.prod(frame.size))))
    thickness = round(line_height / 9)
    # The best detection is drawn last, so that it is on top.
    colours = [(index, class_colour(int(found.class_ids[index]))) for index in reversed(range(len(found)))]
    if found.packed_masks is not None:
        for index, colour in colours:
            _draw_mask(picture, found.packed_masks, index, colour, thickness)
    for index, colour in colours:
        _draw_box(picture, found, index, colour, thickness)
    if found.keypoints is not None:
        for index, colour in colours:
            _draw_skeleton(picture, found.keypoints[index], keypoint_names, colour, thickness)
    _draw_captions(picture, found, line_height, scores)
    return picture


def class_colour(class_id: int) -> tuple[int, ...]:
    """Return a class's blue, green and red."""
    # Steps of the golden ratio keep neighbouring ids far apart in hue; all are light enough for black text.
    hue = class_id * _GOLDEN_RATIO % 1 + 0.3
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(h=hue, s=0.6, v=1))


def caption_words(label: str, score: float | None, track_id: int | None) -> list[str]:
    """Return the words of a caption, such as `cup`, `#3` and `0.87`."""
    words = [label]
    if track_id is not None:
        words.append(f"#{track_id}")
    if score is not None:
        words.append(f"{score:.2f}")
    return words


def mask_outlines(masks: PackedMasks, index: int) -> list[NDArray[np.int32]]:
    """Return the closed lines [points, 2] round one mask's parts and holes, through its outermost pixels."""
    crop = masks.crop(index)
    if not crop.size:
        return []
    origin = masks.windows[index, :2].tolist()
    outlines, _ = cv2.findContours(crop.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=origin)
    return [np.asarray(outline, np.int32).reshape(-1, 2) for outline in outlines]


def _to_pixels(coordinates: NDArray[Any]) -> NDArray[np.int32]:
    return np.asarray(np.rint(np.clip(coordinates, -_MAX_COORDINATE, _MAX_COORDINATE)), np.int32)


def _draw_mask(picture: Pixels, masks: PackedMasks, index: int, colour: Sequence[int], thickness: int) -> None:
    """Tint a mask's pixels. Its outline parts it from a neighbour of the same class."""
    region = picture[masks.window(index)]
    if not region.size:
        return
    blend = np.column_stack([(1 - _MASK_OPACITY) * np.eye(3), np.multiply(_MASK_OPACITY, colour)])
    cv2.copyTo(cv2.transform(region, blend), masks.crop(index).view(np.uint8), region)
    cv2.polylines(picture, mask_outlines(masks, index), True, colour, max(1, thickness // 2))


def _draw_box(picture: Pixels, found: Detections, index: int, colour: Sequence[int], thickness: int) -> None:
    # The dark edge shows a box on a background of its own colour.
    for line_colour, width in ((_BLACK, thickness + 2), (colour, thickness)):
        if found.oriented_boxes is None:
            left, top, right, bottom = _to_pixels(found.boxes[index]).tolist()
            cv2.rectangle(picture, (left, top), (right, bottom), line_colour, width)
        else:
            outline = _to_pixels(corners(found.oriented_boxes[index]))
            cv2.polylines(picture, [outline], True, line_colour, width, cv2.LINE_AA)


def _draw_skeleton(
    picture: Pixels, keypoints: NDArray[np.float32], names: Sequence[str] | None, colour: Sequence[int], thickness: int
) -> None:
    points, limbs = skeleton(keypoints, names)
    for line_colour, width in ((_BLACK, thickness + 2), (colour, thickness)):
        cv2.polylines(picture, list(_to_pixels(limbs)), False, line_colour, width, cv2.LINE_AA)
    for point in _to_pixels(points).tolist():
        cv2.circle(picture, point, thickness + 2, _BLACK, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(picture, point, thickness + 1, _WHITE, cv2.FILLED, cv2.LINE_AA)


def _caption_anchors(found: Detections) -> list[list[int]]:
    """Return the box at whose corners each caption may stand."""
    if found.oriented_boxes is None:
        return cast(list[list[int]], _to_pixels(found.boxes).tolist())
    # The corners of the upright box are far from a slanted one, so its own highest corner stands for a box.
    outlines = _to_pixels(corners(found.oriented_boxes)).tolist()
    return [2 * min(outline, key=lambda corner: corner[::-1]) for outline in outlines]


def _draw_captions(picture: Pixels, found: Detections, line_height: int, scores: bool) -> None:
    """Draw black text on the class's colour. The best boxes choose their places first."""
    height, width = picture.shape[:2]
    occupied = np.zeros((height, width), bool)
    track_ids = found.track_id_list()
    for index, box in enumerate(_caption_anchors(found)):
        class_id = int(found.class_ids[index])
        label = found.labels[index] if has_font_for(found.labels[index]) else f"class {class_id}"
        words = caption_words(label, found.scores[index] if scores else None, track_ids[index])
        mask = _caption_mask(words, line_height, width)[:height, :width]
        # Half a caption would be misread, so one that finds no room is left out.
        if region := _free_region(occupied, box, mask.shape):
            occupied[region] = True
            picture[region] = (255 - mask[:, :, None]) * (np.array(class_colour(class_id), np.float32) / 255)


def _caption_mask(words: list[str], line_height: int, max_width: int) -> Pixels:
    """Return the mask of the words, on as few lines as `max_width` allows."""
    lines = [text_mask(words[0], line_height)]
    for word in words[1:]:
        mask = text_mask(word, line_height)
        if lines[-1].shape[1] + mask.shape[1] <= max_width:
            lines[-1] = np.hstack([lines[-1], mask])
        else:
            lines.append(mask)
    caption = np.zeros((len(lines) * line_height, max(line.shape[1] for line in lines)), np.uint8)
    for row, line in enumerate(lines):
        caption[row * line_height : (row + 1) * line_height, : line.shape[1]] = line
    return caption


def _free_region(occupied: NDArray[np.bool_], box: Sequence[int], shape: tuple[int, ...]) -> tuple[slice, slice] | None:
    """Return the rows and columns of a free place at a corner of the box and inside the frame, if there is one."""
    left, top, right, bottom = box
    height, width = shape
    for x in (left, right - width):
        for y in (top - height, top, bottom, bottom - height):
            column = max(0, min(x, occupied.shape[1] - width))
            row = max(0, min(y, occupied.shape[0] - height))
            region = slice(row, row + height), slice(column, column + width)
            if not occupied[region].any():
                return region
    return None


def has_font_for(text: str) -> bool:
    """Return whether a font on this machine has all of the text's letters."""
    return text.isascii() or _font_file(text) is not None


@lru_cache(maxsize=1024)
def text_mask(text: str, height: int) -> Pixels:
    """Return a line of text as white on black, with a margin at each end. `has_font_for` must hold for it."""
    margin = height // 6
    baseline = round(0.74 * height)
    if text.isascii():
        thickness = max(1, round(height / 14))
        (_, capital_height), _ = cv2.getTextSize("H", _ASCII_FONT, 1, 1)
        scale = 0.6 * height / capital_height
        (width, _), _ = cv2.getTextSize(text, _ASCII_FONT, scale, thickness)
        mask = np.zeros((height, width + 2 * margin), np.uint8)
        cv2.putText(mask, text, (margin, baseline), _ASCII_FONT, scale, (255,), thickness, cv2.LINE_AA)
        return mask
    # OpenCV's fonts have only ASCII.
    font = ImageFont.truetype(cast(str, _font_file(text)), round(0.8 * height))
    picture = Image.new("L", (round(font.getlength(text)) + 2 * margin, height))
    ImageDraw.Draw(picture).text((margin, baseline), text, fill=255, font=font, anchor="ls")
    return np.asarray(picture)


@lru_cache(maxsize=1024)
def _font_file(text: str) -> str | None:
    """Return the path of a scalable font that has all of the text's letters, if fontconfig knows one."""
    pattern = ":charset=" + " ".join(f"{ord(letter):x}" for letter in set(text))
    with suppress(OSError, subprocess.SubprocessError):
        # fc-match gives the best font, but gives one even if none has the letters.
        complete = _run_fontconfig("fc-list", pattern).splitlines()
        best = _run_fontconfig("fc-match", pattern).strip()
        if best in complete:
            # This raises OSError for a bitmap font, which cannot be scaled.
            ImageFont.truetype(best, _UNUSUAL_FONT_SIZE)
            return best
    return None


def _run_fontconfig(tool: str, pattern: str) -> str:
    return subprocess.run([tool, "-f", "%{file}\n", pattern], capture_output=True, text=True, timeout=5).stdout
