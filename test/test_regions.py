"""`roi`, `ignore_mask`, `agnostic_nms` and `tile_size`, through `Detector` and `jsk-dl`."""

import json
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detector, InputError
from support import outliner as outliners
from support.eval_fixtures import lasting_worker  # noqa: F401
from support.exports import constant_model, saved
from support.scoring import command, refusal, result_of
from support.spotter import BGR, scene

THREE = scene(("red", 0, 0), ("green", 160, 0), ("blue", 280, 280))


@pytest.fixture
def on_device(on_device, lasting_worker, monkeypatch):  # noqa: F811
    """These tests leave their worker alone, so they share it."""
    monkeypatch.setenv("JSK_DL_RUNTIME_DIR", str(lasting_worker))
    return on_device


@pytest.fixture
def top_rows(tmp_path):
    """A mask of half the spotter's frames' size, whose upper five eighths are white."""
    pixels = np.zeros((160, 160), np.uint8)
    pixels[:100] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), pixels)
    return tmp_path / "mask.png"


def many_boxes(folder, boxes, scores, class_ids):
    """Return a model without NMS that gives these boxes on its 64x64 image."""
    # The last column is for "no object".
    shares = np.eye(max(class_ids) + 2)[class_ids] * np.array(scores)[:, None] + 1e-6
    shares[:, -1] = 1 - np.array(scores)
    boxes = np.array(boxes) / 64
    boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    return saved(constant_model({"logits": np.log(shares)[None], "pred_boxes": boxes[None]}), folder, "head: detr")


def test_roi_as_an_argument_an_attribute_and_for_one_call(spotter, on_device):
    pixels = scene(("red", 0, 0), ("green", 200, 120))
    with Detector(spotter, roi=[160, 80, 320, 240], **on_device) as detector:
        quarters = [[x, y, x + 20, y + 20] for y in (120, 140) for x in (200, 220)]
        assert sorted(detector.detect(pixels).boxes.tolist()) == sorted(quarters)
        assert detector.detect(pixels, roi=[]).labels == ["red", "green"]
        assert detector.detect(pixels, roi=np.array([0, 0, 9999, 9999])).labels == ["red", "green"]
        assert next(detector.detect_many([pixels], roi="0,0,160,160")).labels == ["red"] * 4
        with pytest.raises(InputError, match=r"roi \[160, 80, 320, 240\] lies outside the 160x160 frame"):
            detector.detect(pixels[:160, :160])
        assert detector.roi == (160, 80, 320, 240)
        detector.roi = None
        assert detector.detect(pixels).labels == ["red", "green"]


def test_roi_starts_at_any_pixel_in_every_encoding(spotter, on_device):
    bgr = np.pad(scene(("red", 80, 120)), ((11, 9), (7, 13), (0, 0)))
    bayer = np.zeros(bgr.shape[:2], np.uint8)
    bayer[::2, ::2] = bgr[::2, ::2, 2]
    planes = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    nv12 = np.vstack([planes[:340], planes[340:].reshape(2, -1).T.reshape(170, 340)])
    frames = {"rgba8": cv2.cvtColor(bgr, cv2.COLOR_BGR2RGBA), "mono8": bgr[..., 2], "bgr16": bgr.astype("u2") * 257}
    with Detector(spotter, roi=(7, 11, 327, 331), **on_device) as detector:
        for encoding, pixels in (frames | {"bayer_rggb8": bayer, "nv12": nv12}).items():
            found = detector.detect(pixels, encoding)
            assert (found.labels, found.boxes.tolist()) == (["red"], [[87, 131, 127, 171]]), encoding


@pytest.mark.parametrize("task", ["seg", "pose", "obb"])
def test_shapes_in_a_roi_are_in_the_whole_frames_pixels(tmp_path, on_device, task):
    pixels = np.zeros((300, 400, 3), np.uint8)
    cv2.circle(pixels, (220, 150), 40, BGR["red"], -1)
    cv2.circle(pixels, (20, 20), 9, BGR["blue"], -1)
    with Detector(outliners.write(tmp_path, task), **on_device) as detector:
        found = detector.detect(pixels, roi=[101, 53, 341, 293])
        alone = detector.detect(pixels[53:293, 101:341])
    assert found.labels == ["red"]
    np.testing.assert_allclose(found.boxes, alone.boxes + np.array([101, 53, 101, 53]), atol=1e-3)
    if task == "seg":
        assert np.array_equal(found.masks, np.pad(alone.masks, ((0, 0), (53, 7), (101, 59))))
    elif task == "pose":
        np.testing.assert_allclose(found.keypoints, alone.keypoints + np.array([101, 53, 0]), atol=1e-3)
    else:
        np.testing.assert_allclose(found.oriented_boxes, alone.oriented_boxes + np.array([101, 53, 0, 0, 0]), atol=1e-3)


def test_ignore_mask_as_an_argument_an_attribute_and_for_one_call(spotter, on_device, top_rows):
    with Detector(spotter, ignore_mask=top_rows, **on_device) as detector:
        assert detector.detect(THREE, max_detections=1).labels == ["blue"]
        assert detector.detect(THREE, roi=[160, 160, 320, 320]).labels == ["blue"] * 4
        assert len(detector.detect(THREE, ignore_mask="")) == 3
        with pytest.raises(InputError, match="is 160x160, which is not the aspect ratio of the 320x200 frame"):
            detector.detect(THREE[:200])
        with pytest.raises(InputError, match=r"cannot read ignore_mask .*missing.png"):
            detector.ignore_mask = top_rows.with_name("missing.png")
        moved = top_rows.rename(top_rows.with_name("moved.png"))
        detector.score_thresh = 0.3
        assert (detector.ignore_mask, detector.detect(THREE, nms_thresh=0.5).labels) == (str(top_rows), ["blue"])
        detector.ignore_mask = None
        assert len(detector.detect(THREE)) == 3
        assert [found.labels for found in detector.detect_many([THREE] * 2, ignore_mask=moved)] == [["blue"]] * 2


def test_ignored_boxes_do_not_use_up_max_detections_however_many_they_are(spotter, on_device, top_rows):
    def frames():
        buffer = scene()
        for column in range(3):
            buffer[:] = scene(("red", 40 * column, 280)) // 8 * 7
            buffer[:200] = 255
            yield buffer

    # The white part gives 120 better boxes.
    with Detector(spotter, multi_label=True, max_detections=1, ignore_mask=top_rows, **on_device) as detector:
        assert detector.detect(next(frames())).boxes.tolist() == [[0, 280, 40, 320]]
        assert [found.boxes[:, 0].tolist() for found in detector.detect_many(frames())] == [[0], [40], [80]]


def test_agnostic_nms_leaves_a_box_its_best_class_with_multi_label(spotter, on_device):
    pixels = scene(("yellow", 0, 0))
    with Detector(spotter, multi_label=True, agnostic_nms=True, **on_device) as detector:
        assert detector.detect(pixels).labels == ["red"]
        assert detector.detect(pixels, agnostic_nms=False).labels == ["red", "green"]


def test_agnostic_nms_has_a_threshold_for_a_model_without_nms(tmp_path, on_device):
    model = many_boxes(tmp_path, [[0, 0, 20, 20], [1, 0, 21, 20], [10, 0, 30, 20]], [0.9, 0.8, 0.7], [0, 1, 2])
    with Detector(model, **on_device) as detector:
        assert (detector.nms_thresh, detector.detect(THREE).labels) == (1, ["0", "1", "2"])
        assert detector.detect(THREE, agnostic_nms=True).labels == ["0", "2"]
        detector.agnostic_nms = True
        assert (detector.nms_thresh, detector.detect(THREE).labels) == (0.7, ["0", "2"])
        assert detector.detect(THREE, nms_thresh=0.2).labels == ["0"]
        detector.agnostic_nms = False
        assert detector.nms_thresh == 1


def test_a_models_own_limit_holds_for_each_tile_and_max_detections_for_all(tmp_path, on_device):
    model = many_boxes(tmp_path, [[28, 28, 30, 30], [34, 34, 36, 36]], [0.9, 0.8], [0, 1])
    with Detector(model, tile_size=200, **on_device) as detector:
        assert detector.detect(THREE).labels == ["0"] * 5 + ["1"] * 5
        assert detector.detect(THREE, max_detections=3).labels == ["0"] * 3
        assert detector.detect(THREE, tile_size=0).labels == detector.detect(THREE, tile_size=320).labels == ["0", "1"]
        with pytest.raises(InputError, match="cuts 320x320 pixels into 6400 tiles, and the limit is 256"):
            detector.detect(THREE, tile_size=4)


def test_the_best_boxes_are_kept_of_tiles_that_give_more_than_an_answer_holds(spotter, on_device):
    pixels = np.full((720, 720, 3), 200, np.uint8)
    pixels[-8:, -8:] = BGR["blue"]
    with Detector(spotter, tile_size=64, **on_device) as detector:
        found = detector.detect(pixels)
    assert (len(found), found.labels[0], found.boxes[0].tolist()) == (100, "blue", [712, 712, 720, 720])


def test_tiles_find_what_is_too_small_and_join_what_their_seams_cut(tmp_path, on_device):
    pixels = np.zeros((900, 1500, 3), np.uint8)
    cv2.ellipse(pixels, (750, 450), (500, 250), 20, 0, 360, BGR["red"], -1)
    pixels[40:80, 500:800] = BGR["green"]
    pixels[870, 1450] = BGR["blue"]
    shapes = (pixels[..., ::-1] > 0).transpose(2, 0, 1)
    with Detector(outliners.write(tmp_path, "seg"), **on_device) as detector:
        assert detector.detect(pixels).labels == ["red", "green"]
        for roi in (None, [201, 33, 1480, 880]):
            found = detector.detect(pixels, tile_size=640, roi=roi)
            found = found[found.class_ids.argsort()]
            assert found.labels == ["red", "green", "blue"]
            boxes = np.array([cv2.boundingRect(shape.astype("u1")) for shape in shapes])
            np.testing.assert_allclose(found.boxes, np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), atol=0.01)
            for mask, shape in zip(found.masks[:2], shapes, strict=False):
                assert (mask & shape).sum() / (mask | shape).sum() > 0.95


def test_threads_and_streams_get_their_own_tiles(spotter, on_device):
    frames = [np.zeros((166, 268, 3), np.uint8) for _ in range(6)]
    expected = [[[8 * index, 8, 8 * index + 8, 16]] for index in range(6)]
    for frame, ((left, top, right, bottom),) in zip(frames, expected, strict=True):
        frame[top:bottom, left:right] = BGR["green"]
    with Detector(spotter, tile_size=64, **on_device) as detector, ThreadPoolExecutor(4) as pool:
        assert [found.boxes.tolist() for found in pool.map(detector.detect, frames * 3)] == expected * 3
        assert [found.boxes.tolist() for found in detector.detect_many(frames)] == expected


def test_the_flags_of_detect_and_bench(spotter, on_device, top_rows, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), scene(("red", 200, 0), ("yellow", 280, 280), ("blue", 0, 280)))
    common = [tmp_path / "a.png", "--model", spotter, "--device", on_device["device"], "--ignore-mask", top_rows]
    flags = [*common, "--multi-label", "--agnostic-nms", "--roi", "160,0,320,320"]
    command("detect", *flags, "--json", tmp_path / "found.json")
    (frame,) = json.loads((tmp_path / "found.json").read_text())["frames"]
    assert [each["label"] for each in frame["detections"]] == ["red"]
    assert result_of("bench", *flags, "--seconds", "0.01")["boxes_per_frame"] == 1
    for name in ("detect", "bench"):
        assert "mask.png is an input" in refusal(name, *common, "--json", top_rows)
        assert "the limit is 256" in refusal(name, *common, "--tile-size", "4")
        assert "lies outside the 320x320 frame" in refusal(name, *common, "--roi", "400,0,500,9")
    assert "mask.png is an input" in refusal("detect", *common, "-o", top_rows)
