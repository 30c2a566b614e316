"""No command loses an input or a result: full disks, two commands at once, and odd names."""

import json
import os
import shutil
import signal
import subprocess

import cv2
import numpy as np
import pytest

from support import bags
from support.disks import on_small_disk
from support.machine import start_python, wait_for
from support.scoring import command, refusal, result_of
from support.videos import frame_count, video

SHIFT_JIS = os.fsdecode("動画".encode("shift-jis"))
ODD_STEMS = {"Shift-JIS": SHIFT_JIS, "long": "n" * 250, "URI": "a#b?c=%20d", "pattern": "a%03d"}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def noise(tmp_path):
    """A folder of images that do not compress, each with a red square."""
    random = np.random.default_rng(0)
    (tmp_path / "noise").mkdir()
    for number in range(40):
        pixels = random.integers(0, 64, (320, 320, 3), np.uint8)
        pixels[40:80, 40:80] = (0, 0, 255)
        cv2.imwrite(str(tmp_path / f"noise/{number}.jpg"), pixels)
    return tmp_path / "noise"


@pytest.fixture
def project(tmp_path, spotter, monkeypatch):
    """The working folder, with a descriptor, its weights and names, images with labels, a video and a bag."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(spotter, "w.onnx")
    for name in ("own.names", "flag.names", "truth.names"):
        (tmp_path / name).write_text("red\ngreen\nblue\n")
    (tmp_path / "obj.data").write_text("classes = 3\nnames = flag.names\n")
    (tmp_path / "m.yaml").write_text("weights: w.onnx\nlabel_names: own.names\n")
    (tmp_path / "set").mkdir()
    cv2.imwrite("set/a.png", bags.picture(0))
    (tmp_path / "set/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    shutil.copy("own.names", "set/classes.txt")
    video(tmp_path / "in.avi", 2)
    command("pack", "set", "-o", "run")
    return tmp_path


MODEL_FILES = ["m.yaml", "w.onnx", "own.names"]
LABEL_FILES = ["set/a.png", "set/a.txt", "set/classes.txt"]
OVERWRITES = {
    "detect set --model m.yaml --json": [*MODEL_FILES, "set/a.png"],
    "detect set --model w.onnx --label-names obj.data --json": ["w.onnx", "obj.data", "flag.names"],
    "detect in.avi --model m.yaml --track --mot": [*MODEL_FILES, "in.avi"],
    "detect in.avi --model m.yaml -o": ["in.avi"],
    "bench set --model m.yaml --json": [*MODEL_FILES, "set/a.png"],
    "inspect m.yaml --json": MODEL_FILES,
    "inspect w.onnx --label-names flag.names --json": ["flag.names"],
    "doctor --model m.yaml --json": MODEL_FILES,
    "quantize run --model m.yaml -o q.onnx --json": [*MODEL_FILES, "run/metadata.yaml"],
    "eval set --labels set --model m.yaml --json": [*MODEL_FILES, *LABEL_FILES],
    "eval set --labels set --model m.yaml --truth-names truth.names --csv": [*MODEL_FILES, "truth.names"],
    "eval run --model m.yaml --save-coco": ["run/metadata.yaml", "run/run.mcap"],
    "eval run --detections /found --label-names flag.names --report": ["flag.names"],
    "compare set --labels set --model w.onnx --model m.yaml --report": [*MODEL_FILES, *LABEL_FILES],
}


@pytest.mark.parametrize("words", OVERWRITES)
def test_no_command_writes_over_a_file_that_it_reads(project, words):
    before = contents(project)
    for target in OVERWRITES[words]:
        assert (project / target).exists()
        assert f"{target} is an input" in refusal(*words.split(), target)
    assert contents(project) == before


def test_two_outputs_with_one_file_are_refused(project):
    (project / "link").symlink_to("r.json")
    assert "two outputs" in refusal("detect", "in.avi", "--track", "--json", "r.json", "--mot", "link")


@pytest.mark.parametrize(
    "words", ["detect in.avi", "detect in.avi --json -", "inspect", "models", "pack set -o b.mcap"]
)
def test_standard_output_on_a_full_disk(project, model, words):
    flags = {"detect": model, "inspect": model[:2]}.get(words.split()[0], [])
    arguments = [project / word if word in ("in.avi", "set", "b.mcap") else word for word in words.split()]
    with open("/dev/full", "w") as full:
        process = start_python("-m", "jsk_dl_perception", *arguments, *flags, stdout=full, stderr=subprocess.PIPE)
    assert process.communicate()[1].endswith("error: cannot write standard output: No space left on device\n")
    assert process.returncode == 2


def test_one_output_that_fails_does_not_cost_the_others(project, model):
    outcome = command("eval", "set", "--labels", "set", *model, "--json", "/dev/full", "--csv", "c.csv", status=2)
    assert "/dev/full: No space left" in outcome.log and "AP" in outcome.out
    assert (project / "c.csv").read_text().startswith("name,objects,AP")


@pytest.mark.parametrize("suffix", [".mp4", pytest.param(".avi", marks=pytest.mark.extended)])
def test_a_video_on_a_disk_that_fills_plays_as_far_as_it_got(noise, tmp_path, model, suffix):
    out = tmp_path / f"disk/out{suffix}"
    result = on_small_disk(out.parent, 1 << 20, "detect", *[noise] * 4, *model, "-o", out, "--json", "-")
    count = len(json.loads(result.stdout)["frames"])
    assert result.returncode == 2 and f"No space left on device, so it ends after {count} frames" in result.stderr
    assert 5 < frame_count(out) == count


@pytest.mark.extended
@pytest.mark.parametrize("size", [4096, 1 << 20])
def test_an_earlier_video_outlives_a_disk_that_fills(noise, tmp_path, model, size):
    out = tmp_path / "disk/out.mp4"
    out.parent.mkdir()
    out.write_text("earlier")
    result = on_small_disk(out.parent, size, "detect", *[noise] * 4, *model, "-o", out)
    assert result.returncode == 2 and "No space left on device" in result.stderr
    assert contents(out.parent) == {out: b"earlier"}


@pytest.mark.parametrize(
    ("label_format", "size"),
    [("coco", 400_000), *(pytest.param("voc", 400_000 + n * 4096, marks=pytest.mark.extended) for n in (0, 3, 6, 9))],
)
def test_extract_on_a_disk_that_fills_labels_each_image_that_it_wrote(noise, tmp_path, model, label_format, size):
    out = tmp_path / "disk/out"
    result = on_small_disk(out.parent, size, "extract", noise, "-o", out, "--format", label_format, *model)
    assert result.returncode == 2 and "No space left on device" in result.stderr
    frames = result_of("eval", out, "--labels", out, *model)["frames"]
    assert 3 < frames["labelled"] == len(list(out.rglob("*.jpg"))) < 40
    assert not list(out.rglob(".*"))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["b.mcap", "b.db3", "b.bag", "folder"])
def test_a_bag_on_a_disk_that_fills_leaves_nothing(noise, tmp_path, name):
    result = on_small_disk(tmp_path / "disk", 300_000, "pack", noise, "-o", tmp_path / "disk" / name)
    assert result.returncode == 2 and ("No space left" in result.stderr or "disk is full" in result.stderr)
    assert not os.listdir(tmp_path / "disk")


@pytest.mark.parametrize(
    "words", ["detect --json r.json", "detect --track --mot r.txt", "extract -o out --format voc"], ids=str
)
def test_a_second_command_is_refused_an_output_that_is_in_use(tmp_path, model, words):
    name, *flags = (tmp_path / word if word in ("r.json", "r.txt", "out") else word for word in words.split())
    output = next(flag for flag in flags if not isinstance(flag, str))
    clip = video(tmp_path / "in.avi", 100)
    first = start_python("-m", "jsk_dl_perception", name, clip, *model, *flags, stdout=subprocess.DEVNULL)
    wait_for(lambda: output.exists() and (any(output.iterdir()) if output.is_dir() else output.stat().st_size))
    first.send_signal(signal.SIGSTOP)
    try:
        assert "another command is writing to" in refusal(name, clip, *model, *flags)
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait() == 0
    if output.suffix == ".json":
        assert len(json.loads(output.read_text())["frames"]) == 100


@pytest.mark.parametrize("stem", ODD_STEMS.values(), ids=ODD_STEMS)
def test_odd_names_work_for_every_output(tmp_path, model, stem):
    folder = tmp_path / stem
    folder.mkdir()
    clip = video(tmp_path / "in.avi", 3).rename(folder / f"{stem}.avi")
    command("detect", clip, *model, "-o", folder / f"{stem}.mp4", "--json", folder / f"{stem}.json")
    assert len(json.loads((folder / f"{stem}.json").read_text())["frames"]) == 3
    assert frame_count((folder / f"{stem}.mp4").rename(tmp_path / "out.mp4")) == 3
    outputs = {"--report": ".html", "--csv": ".csv", "--save-coco": ".coco", "--json": ".json"}
    command("eval", clip, *model, *(word for flag, end in outputs.items() for word in (flag, folder / f"{stem}{end}")))
    command("extract", clip, *model, "-o", folder / f"{stem}.out")
    for suffix in (".db3", ".mcap", ".bag", ""):
        command("pack", clip, "-o", folder / f"{stem}{suffix}")
        assert result_of("eval", folder / f"{stem}{suffix}", *model)["frames"]["read"] == 3
    expected = {".avi", ".out", ".db3", ".mcap", ".bag", "", *outputs.values()}
    assert {name.removeprefix(stem) for name in os.listdir(folder)} == expected
    assert set(os.listdir(tmp_path)) == {stem, "out.mp4"}


def test_a_name_that_is_too_long_is_refused_before_the_work(project):
    assert "File name too long" in refusal("detect", "in.avi", "--json", "n" * 256)


def test_linked_subfolders_and_parent_steps(tmp_path, model):
    for name, number in (("real/inner/a.png", 0), ("real/x.png", 1), ("top/x.png", 2)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / name), bags.picture(number))
    (tmp_path / "top/link").symlink_to("../real/inner")
    command("detect", tmp_path / "top", tmp_path / "top/link/../x.png", *model, "--json", tmp_path / "r.json")
    frames = json.loads((tmp_path / "r.json").read_text())["frames"]
    expected = ["top/link/a.png", "top/x.png", "real/x.png"]
    assert [frame["source"] for frame in frames] == [str(tmp_path / name) for name in expected]
