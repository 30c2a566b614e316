"""Reading the image of `ignore_mask`, and which detections lie on it."""

import os
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from jsk_dl_perception import Detections, InputError
from jsk_dl_perception.images.ignore_mask import read_ignore_mask
from jsk_dl_perception.masks import PackedMasks

SIZE = (64, 48)
# White from column 32 on, in the upper half.
GREY = np.zeros(SIZE[::-1], np.uint8)
GREY[:24, 32:] = 255
FULL = np.full_like(GREY, 255)
# In each quarter of the image: upper left, upper right, lower left, lower right.
QUARTERS = [[4, 4, 28, 20], [36, 4, 60, 20], [4, 28, 28, 44], [36, 28, 60, 44]]


def with_boxes(boxes):
    count = len(boxes)
    return Detections(np.float32(boxes), np.ones(count, "f4"), np.zeros(count, "i4"), ["cup"] * count)


def mask_of(folder, pixels=GREY):
    cv2.imwrite(str(folder / "mask.png"), pixels)
    return read_ignore_mask(str(folder / "mask.png"))


def by_opencv(pixels):
    return lambda path: cv2.imwrite(str(path), pixels)


def by_pillow(image, **options):
    return lambda path: image.save(path, **options)


def indexed(palette):
    image = Image.fromarray((GREY == 0).astype("u1"))
    image.putpalette(palette)
    return image


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 3
    return by_pillow(ImageOps.flip(ImageOps.mirror(Image.fromarray(GREY))), exif=exif)


FILES = {
    **{f"grey.{suffix}": by_opencv(GREY) for suffix in ("png", "jpg", "bmp", "pgm", "tif", "webp")},
    "colour.PNG": by_opencv(np.dstack([GREY] * 3)),
    "16 bits.png": by_opencv(GREY.astype("u2") * 257),
    "255 in 16 bits.png": by_opencv(GREY.astype("u2")),
    "zero and one.png": by_opencv(GREY // 255),
    "float.tif": by_opencv(np.float32(GREY / 255)),
    "two greys.png": by_opencv(np.where(GREY, 200, 60).astype("u1")),
    "opaque.png": by_opencv(np.dstack([GREY, GREY, GREY, FULL])),
    "white under transparent.png": by_opencv(np.dstack([FULL, FULL, FULL, GREY])),
    "unused alpha.png": by_opencv(np.dstack([GREY, GREY, GREY, 0 * GREY])),
    "alpha in 16 bits.png": by_opencv(np.dstack([FULL, FULL, FULL, GREY]).astype("u2") * 257),
    "grey and alpha.png": by_pillow(Image.fromarray(np.dstack([FULL, GREY]))),
    **{f"1 bit.{suffix}": by_pillow(Image.fromarray(GREY > 0)) for suffix in ("png", "bmp", "pbm", "tif")},
    "white first in the palette.png": by_pillow(indexed([255] * 3 + [0] * 3)),
    "transparent in the palette.png": by_pillow(indexed([255] * 6), transparency=1),
    "rotated.jpg": rotated_by_exif(),
    "マスク.png": by_pillow(Image.fromarray(GREY)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_a_mask_gives_the_same_one(tmp_path, name, warned):
    FILES[name](tmp_path / name)
    covered = read_ignore_mask(str(tmp_path / name)).covers(with_boxes(QUARTERS), SIZE)
    assert (covered.tolist(), warned()) == ([False, True, False, False], [])


def test_a_mask_without_white_gets_a_warning(tmp_path, warned):
    assert not mask_of(tmp_path, np.dstack([0 * GREY, 0 * GREY, GREY])).covers(with_boxes(QUARTERS), SIZE).any()
    assert "has no white part" in warned()[0]


@pytest.mark.parametrize("factor", [1, 10, 0.5])
def test_a_box_goes_if_more_than_half_of_it_is_white_in_a_frame_of_any_size(tmp_path, factor):
    boxes = [[22, 0, 42, 9], [22.5, 0, 42, 9], [31.7, 1.2, 32.4, 1.3], [31.6, 1.2, 32.3, 1.3], [0, 0, 64, 48]]
    boxes += [[40, -30, 200, 20], [40, 5, 40, 5]]
    covered = mask_of(tmp_path).covers(with_boxes(np.multiply(boxes, factor)), (int(64 * factor), int(48 * factor)))
    assert covered.tolist() == [False, True, True, False, False, True, False]


def test_an_object_with_a_mask_is_judged_by_it(tmp_path):
    masks = np.zeros((3, 96, 128), bool)
    masks[0, :40, 70:100] = True
    masks[1, :40, 50:60] = True
    found = with_boxes([[0, 0, 100, 96], [50, 0, 128, 40], [70, 0, 128, 40]])
    found = replace(found, packed_masks=PackedMasks.from_full(masks))
    # The last mask is empty, so its box counts.
    assert mask_of(tmp_path).covers(found, (128, 96)).tolist() == [True, False, True]


def test_an_oriented_box_is_judged_by_its_own_area(tmp_path):
    stripe = cv2.line(np.zeros_like(GREY), (0, 0), (47, 47), 255, 7)
    oriented = np.float32([[24, 24, 50, 4, np.pi / 4], [24, 24, 50, 4, -np.pi / 4], [0, 0, 40, 4, np.pi / 4]])
    found = replace(with_boxes([[5, 5, 43, 43], [5, 5, 43, 43], [0, 0, 16, 16]]), oriented_boxes=oriented)
    assert mask_of(tmp_path, stripe).covers(found, SIZE).tolist() == [True, False, True]


def test_only_frames_of_its_aspect_ratio_fit(tmp_path):
    mask = mask_of(tmp_path, np.full((480, 848), 255, np.uint8))
    mask.check_fits((1920, 1080))
    for size in [(640, 480), (480, 848), (1920, 1200)]:
        with pytest.raises(
            InputError, match=r"mask.png is 848x480, which is not the aspect ratio of the \d+x\d+ frame"
        ):
            mask.check_fits(size)


def test_a_file_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    first = mask_of(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_ignore_mask("~/mask.png") is first
    (tmp_path / "new").mkdir()
    mask_of(tmp_path / "new", 255 - GREY).path.replace(first.path)
    assert read_ignore_mask("~/mask.png").covers(with_boxes(QUARTERS), SIZE).tolist() == [True, False, True, True]


def test_a_mask_in_a_ros_package(tmp_path, monkeypatch):
    for folder in ("share/ament_index/resource_index/packages", "share/robot"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "share/ament_index/resource_index/packages/robot").touch()
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path))
    assert mask_of(tmp_path / "share/robot") is read_ignore_mask("package://robot/mask.png")


def test_a_bad_file_is_refused_by_name(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "layers.xcf").write_bytes(b"gimp xcf v011\0" + bytes(99))
    (tmp_path / "cut.png").write_bytes(cv2.imencode(".png", GREY)[1].tobytes()[:60])
    os.mkfifo(tmp_path / "pipe.png")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1 << 32)
    for name, cause in [
        ("missing.png", "No such file"),
        ("", "is not a file"),
        ("pipe.png", "is not a file"),
        ("huge.png", "larger than the limit"),
        *((name, "not an image that can be decoded") for name in ("empty.png", "layers.xcf", "cut.png")),
    ]:
        with pytest.raises(InputError, match=f"ignore_mask {tmp_path / name}.*{cause}"):
            read_ignore_mask(str(tmp_path / name))
