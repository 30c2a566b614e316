"""`jsk-dl detect`: its inputs, its outputs and its errors."""

import json

import cv2
import numpy as np
import pytest

from jsk_dl_perception import Detections
from jsk_dl_perception.cli.common.detection_files import detections_as_json
from jsk_dl_perception.masks import PackedMasks
from support import outliner
from support.machine import jsk_dl
from support.spotter import scene
from support.videos import frame_count, video


def write_image(path, colour="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", scene((colour, 80, 120)))[1].tobytes())
    return path


def test_one_image_to_json_and_an_annotated_copy(detect, tmp_path, spotter):
    result = detect(
        write_image(tmp_path / "猫.png"), "--json", "-", "-o", tmp_path / "out.png", "--label-names", "a,b,c"
    )
    detection = {"label": "a", "class_id": 0, "score": 0.92414, "box": [80, 120, 120, 160]}
    frame = {"source": str(tmp_path / "猫.png"), "index": 0, "width": 320, "height": 320, "detections": [detection]}
    header = {"format_version": 1, "model": str(spotter), "device": "cpu", "precision": "fp32"}
    assert (result.returncode, json.loads(result.stdout)) == (0, {**header, "frames": [frame]})
    drawn = cv2.imread(str(tmp_path / "out.png"))
    assert drawn[140, 80].tolist() not in ([0, 0, 0], [0, 0, 255]) and drawn[140, 100].tolist() == [0, 0, 255]


def test_folders_keep_their_layout_and_equal_names_do_not_collide(detect, tmp_path):
    for name, colour in [("a/10.png", "red"), ("a/2.PNG", "green"), ("a/deep/1.png", "blue"), ("b/10.png", "blue")]:
        write_image(tmp_path / name, colour)
    (tmp_path / "a/notes.txt").write_text("no image")
    result = detect(tmp_path / "a", tmp_path / "b", "-o", tmp_path / "out")
    assert result.stdout == "2.PNG: 1 green\n10.png: 1 red\ndeep/1.png: 1 blue\n10.png: 1 blue\n"
    written = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*")}
    assert written == {"2.PNG", "10.png", "deep/1.png", "10-2.png"}


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
def test_a_video_gives_every_frame_in_order(detect, tmp_path, suffix):
    result = detect(video(tmp_path / "in.avi", 20), "--json", tmp_path / "new/r.json", "-o", tmp_path / f"out{suffix}")
    frames = json.loads((tmp_path / "new/r.json").read_text())["frames"]
    left_edges = [(frame["index"], frame["detections"][0]["box"][0]) for frame in frames]
    assert left_edges == [(index, index % 8 * 40) for index in range(20)]
    assert (result.returncode, frame_count(tmp_path / f"out{suffix}")) == (0, 20)
    assert cv2.VideoCapture(str(tmp_path / f"out{suffix}")).get(cv2.CAP_PROP_FPS) == 12
    assert detect(tmp_path / "in.avi", "--max-frames", 3).stdout.count("\n") == 3


def test_a_broken_input_is_an_error_entry_and_the_others_are_done(detect, tmp_path):
    (tmp_path / "broken.jpg").write_text("nonsense")
    cut = video(tmp_path / "cut.avi", 40)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    result = detect(tmp_path / "broken.jpg", cut, write_image(tmp_path / "good.png"), "--json", "-")
    first, *middle, cut_off, last = json.loads(result.stdout)["frames"]
    assert result.returncode == 2
    assert "detections" not in first and first["error"] in result.stderr
    assert len(middle) > 10 and "of its 40 frames" in cut_off["error"]
    assert len(last["detections"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}/absent.png"], "absent.png: no such file"),
        (["987"], "/dev/video987: no such file, folder or camera"),
        (["/dev/null"], "is it a camera"),
        (["{}/a.png", "--score-thresh", "50"], "score_thresh must be a number from 0 to 1"),
        (["{}/a.png", "--model", "{}/absent.onnx"], "cannot read the model"),
        (["{}/a.png", "-o", "{}"], "would be overwritten"),
        (["{}/a.png", "{}/a.png", "-o", "{}/one.jpg"], "can hold one image"),
        (["{}/a.png", "--json", "{}/a.png/r.json"], "cannot write"),
        (["{}/a.png", "--json", "/dev/full"], "No space left"),
    ],
)
def test_a_mistake_exits_2_and_is_named(detect, tmp_path, arguments, message):
    write_image(tmp_path / "a.png")
    result = detect(*(argument.format(tmp_path) for argument in arguments))
    assert result.returncode == 2 and message in result.stderr


def test_names_that_the_terminal_cannot_show_are_escaped(detect, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert detect(write_image(tmp_path / "a.png"), "--label-names", "猫,b,c").stdout == "a.png: 1 \\u732b\n"


def test_no_gpu_and_no_fallback_exits_1(spotter, tmp_path):
    image = write_image(tmp_path / "a.png")
    result = jsk_dl("detect", image, "--model", spotter, "--device", "cuda:99", "--no-cpu-fallback")
    assert result.returncode == 1 and "cannot run on cuda:99" in result.stderr


def test_a_change_of_backend_and_a_lost_frame_show_in_the_json(saboteur, spotter, tmp_path):
    clip = video(tmp_path / "in.avi", 3)
    saboteur.inject("nan", "cudnn-fp16")
    document = json.loads(jsk_dl("detect", clip, "--model", spotter, "--json", "-").stdout)
    assert (document["precision"], [frame["precision"] for frame in document["frames"]]) == ("fp16", ["fp32"] * 3)
    saboteur.inject("crash")
    result = jsk_dl("detect", clip, "--model", spotter, "--json", "-", "--max-frames", 1)
    (lost,) = json.loads(result.stdout)["frames"]
    assert result.returncode == 1 and "detections" not in lost and "ended by signal 6" in lost["error"]


def test_json_has_cocos_masks_and_keypoints_and_the_angle():
    coco_mask = pytest.importorskip("pycocotools.mask", reason="needs the eval extra")
    mask = np.tri(30, 40, dtype=np.uint8)
    found = Detections(
        *(np.float32([[0, 0, 30, 30]]), np.float32([0.5]), np.int32([1]), ["cup"]),
        packed_masks=PackedMasks.from_full(mask[None]),
        keypoints=np.float32([[(1.234, 5, 0.87654), (np.nan, 2, 0.5)]]),
        oriented_boxes=np.float32([[15, 14, 30.111, 10, 0.12345]]),
    )
    (entry,) = json.loads(json.dumps(detections_as_json(found), allow_nan=False))
    assert np.array_equal(coco_mask.decode(entry["segmentation"]), mask)
    assert entry["keypoints"] == [1.23, 5, 0.87654, 0, 0, 0]
    assert entry["oriented_box"] == [15, 14, 30.11, 10, 0.12345]


def test_a_pose_model_names_its_keypoints_and_draws_them(detect, tmp_path):
    model = outliner.write(tmp_path, "pose")
    result = detect(write_image(tmp_path / "in.png"), "--model", model, "--json", "-", "-o", tmp_path / "out.png")
    document = json.loads(result.stdout)
    assert document["keypoint_names"] == outliner.KEYPOINT_NAMES
    assert document["frames"][0]["detections"][0]["keypoints"] == [100, 140, 0.75, 90, 130, 0.25]
    drawn = cv2.imread(str(tmp_path / "out.png"))
    assert (drawn[140, 100].tolist(), drawn[130, 90].tolist()) == ([255, 255, 255], [0, 0, 255])
