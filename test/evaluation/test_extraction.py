"""`jsk-dl extract`."""

import json
import signal

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from support import bags
from support.bags import frames, picture, stamp
from support.labels import folder_of
from support.machine import start_python, wait_for
from support.scoring import command, refusal, result_of
from support.videos import video


@pytest.mark.parametrize("label_format", ["coco", "voc", "yolo", "labelme"])
@pytest.mark.parametrize("kind", ["bag", "unstamped bag", "video"])
def test_pre_labels_are_marked_and_join_back(kind, label_format, tmp_path, model):
    records = frames(range(9), raw=True)
    if kind == "unstamped bag":
        records = [(bags.CAMERA, n + 1, bags.compressed(picture(n), 0, form="jpeg")) for n in range(9)]
    source = video(tmp_path / "a.b.avi", 9) if kind == "video" else bags.humble(tmp_path / "run", records)
    out = tmp_path / "out"
    printed = command("extract", source, "-o", out, "--format", label_format, "--every", 3, *model).out
    assert "3 images with 3 model-labelled" in printed
    for frames_from in (source, out):
        result = result_of("eval", frames_from, "--labels", out, *model)
        assert (result["frames"]["labelled"], result["metrics"]["AP"]) == (3, pytest.approx(1))
        assert (result["labels"]["model_labelled_frames"], result["labels"]["unmatched"]) == (3, [])
    command("pack", out, "--labels", out, "-o", tmp_path / "again")
    assert "are model-labelled" in command("eval", tmp_path / "again", "--labels", tmp_path / "again", *model).log
    assert "Wrote 0 images" in command("extract", source, "-o", out, "--every", 3, *model).out


def test_images_keep_their_pixels_and_the_labels_open_in_pycocotools(tmp_path, model):
    noise = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    path = bags.ros1(tmp_path / "run", [(bags.CAMERA, 9, bags.image(noise, stamp(1), encoding="rgb8"))])
    command("extract", path, "-o", tmp_path / "out", *model)
    (image,) = COCO(str(tmp_path / "out/instances.json")).imgs.values()
    assert (image["topic"], image["stamp"]) == (bags.CAMERA, "1700000000.100000000")
    assert np.array_equal(cv2.imread(str(tmp_path / "out/images" / image["file_name"])), noise[..., ::-1])
    command("extract", path, "-o", tmp_path / "bare", "--format", "none")
    written = sorted(file.name for file in (tmp_path / "bare").rglob("*.*"))
    assert written == ["camera_image_1700000000_100000000.png", "extracted.jsonl"]


def test_two_images_that_would_share_a_label_file_are_refused(tmp_path, model):
    images = folder_of(tmp_path / "images", {"a.jpg": picture(0), "a.png": picture(1)})
    assert "two images are named a," in refusal("extract", images, "-o", tmp_path / "out", "--format", "voc", *model)


def test_after_ctrl_c_each_image_has_its_labels(tmp_path, model):
    path = bags.humble(tmp_path / "run", frames([0]) * 3000)
    out = tmp_path / "out"
    process = start_python("-m", "jsk_dl_perception", "extract", path, "-o", out, *model)
    wait_for(lambda: len(list(out.glob("images/*.png"))) > 1)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    labelled = [image["file_name"] for image in json.loads((out / "instances.json").read_text())["images"]]
    assert sorted(labelled) == sorted(file.name for file in (out / "images").iterdir()) and len(labelled) < 3000
