"""`roi`, `ignore_mask`, `agnostic_nms` and `tile_size` in an evaluation."""

import json
import shutil

import cv2
import numpy as np
import pytest

from support import outliner
from support.labels import folder_of, write
from support.scoring import command, refusal, result_of, tp_fn_fp
from support.sequences import LEFT, RIGHT, rows, write_images

FRAMES = [1, 2]


@pytest.fixture
def mask(tmp_path):
    """A mask whose lower right quarter is white."""
    cv2.imwrite(str(tmp_path / "mask.png"), np.uint8([[0, 0], [0, 255]]))
    return tmp_path / "mask.png"


@pytest.fixture
def two_squares(tmp_path, model):
    """The arguments that score a square in the upper left quarter and one in the lower right."""
    images = write_images(tmp_path / "img1", [[LEFT, RIGHT]] * len(FRAMES))
    labels = write(tmp_path / "gt.txt", rows(1, FRAMES) + rows(2, FRAMES, RIGHT))
    return images, "--labels", labels, "--class-map", "person=red", *model


def red_shape(folder, task, polygon):
    """Return the arguments that score the outliner on one labelled red polygon."""
    pixels = cv2.fillPoly(np.zeros((640, 640, 3), np.uint8), [np.int32(polygon)], (0, 0, 255))
    left, top, width, height = cv2.boundingRect(np.int32(polygon))
    entry = {"image_id": 1, "category_id": 1, "bbox": [left, top, width, height]}
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [entry | {"segmentation": [np.ravel(polygon).tolist()]}],
    }
    labels = write(folder / "labels.json", json.dumps(content))
    images = folder_of(folder / "images", {"a.png": pixels})
    return images, "--labels", labels, "--model", outliner.write(folder, task), "--device", "cpu"


@pytest.mark.parametrize("flag", ["--roi", "--ignore-mask"])
def test_an_object_out_of_view_is_not_missed(flag, two_squares, mask, tmp_path):
    value = "0,0,320,160" if flag == "--roi" else mask
    outcome = command("eval", *two_squares, flag, value, "--track", "--json", "-", "--report", tmp_path / "r.html")
    result = json.loads(outcome.out)
    assert tp_fn_fp(result) == [2, 0, 0] and result["metrics"]["AP"] == pytest.approx(1)
    assert (result["metrics"]["tracks"]["objects"], result["metrics"]["tracks"]["MOTA"]) == (2, 1)
    assert result["labels"]["objects_out_of_view"] == 2 and "and so ignored: 2 objects" in outcome.log


@pytest.mark.parametrize(("right", "expected"), [(90, [0, 0, 0]), (140, [0, 0, 0]), (260, [1, 0, 0])])
def test_an_object_across_the_edge_of_roi_is_scored_on_the_part_inside(right, expected, tmp_path, model):
    arguments = red_shape(tmp_path, None, [(100, 100), (299, 100), (299, 199), (100, 199)])
    result = result_of("eval", *arguments, "--roi", f"0,0,{right},1000", "--iou-thresh", 0.9)
    assert tp_fn_fp(result) == expected


@pytest.mark.parametrize(("task", "expected"), [(None, [0, 0, 0]), ("seg", [1, 0, 0])])
def test_an_object_is_on_the_mask_by_the_shape_that_the_model_gives(task, expected, mask, tmp_path, model):
    """The white quarter has most of the L's box, and none of the L."""
    shape = [(280, 280), (599, 280), (599, 311), (311, 311), (311, 599), (280, 599)]
    assert tp_fn_fp(result_of("eval", *red_shape(tmp_path, task, shape), "--ignore-mask", mask)) == expected


def test_each_setting_is_recorded_and_names_the_checkpoint(two_squares, mask, tmp_path):
    kept = tmp_path / "kept"

    def protocol_and_checkpoints(*flags):
        return result_of("eval", *two_squares, "--checkpoints", kept, *flags)["protocol"], len(list(kept.iterdir()))

    cases = [
        (["--tile-size", 0, "--no-agnostic-nms"], "roi", None),
        (["--roi", "0,0,320,160"], "roi", [0, 0, 320, 160]),
        (["--agnostic-nms"], "agnostic_nms", True),
        (["--tile-size", 200], "tile_size", 200),
        (["--ignore-mask", mask], "ignore_mask", str(mask)),
    ]
    for number, (flags, key, value) in enumerate(cases, 1):
        protocol, count = protocol_and_checkpoints(*flags)
        assert (protocol[key], count) == (value, number)
    assert protocol_and_checkpoints("--ignore-mask", shutil.copy(mask, tmp_path / "copy.png"))[1] == len(cases)
    cv2.imwrite(str(mask), np.uint8([[255, 0], [0, 0]]))
    repainted, count = protocol_and_checkpoints("--ignore-mask", mask)
    assert repainted["ignore_mask_sha256"] != protocol["ignore_mask_sha256"] and count == len(cases) + 1


def test_compare_takes_them_for_each_side(two_squares, mask, tmp_path):
    sides = "--ignore-mask", "", "--ignore-mask", mask, "--agnostic-nms", "--no-agnostic-nms"
    printed = command("compare", *two_squares, *sides, "--report", tmp_path / "r.html").out
    assert "letterbox with agnostic_nms\n" in printed and f"letterbox with ignore_mask {mask}\n" in printed
    assert "the objects in its view: A on 4, B on 2" in printed and "they disagree on 2 of 2 frames" in printed


@pytest.mark.parametrize("words", [["eval"], ["compare", "--ignore-mask", ""]], ids=str)
def test_no_output_replaces_the_mask(words, two_squares, mask):
    assert "is an input" in refusal(*words, *two_squares, "--ignore-mask", mask, "--json", mask)


def test_a_region_that_does_not_suit_the_frames_is_bad_input(two_squares, mask):
    cv2.imwrite(str(mask), np.full((9, 16), 255, np.uint8))
    for flags, message in ((["--roi", "400,0,500,9"], "outside the 320x320"), (["--ignore-mask", mask], "is 16x9")):
        log = refusal("eval", *two_squares, *flags)
        assert message in log and "rung" not in log
