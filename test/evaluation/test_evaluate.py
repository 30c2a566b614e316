"""`jsk-dl eval`: its protocol, its JSON, `--min-ap`, and what it refuses."""

import hashlib
import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from support import bags
from support.bags import GROUND_TRUTH, boxes, frames, square, stamp
from support.labels import coco, folder_of, mot
from support.machine import ROOT, jsk_dl, start_python
from support.scoring import command, refusal, result_of, without_timing
from support.spotter import scene
from support.videos import video


def test_the_json_says_what_ran_and_two_runs_differ_only_in_timing(labelled_bag, spotter, model, tmp_path):
    for name in "ab":
        outputs = "--json", tmp_path / f"{name}.json", "--save-coco", tmp_path / f"{name}.coco"
        outputs += "--save-bag", tmp_path / name / "d.mcap"
        printed = command("eval", labelled_bag, "--labels", GROUND_TRUTH, *model, *outputs).out
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in "ab")
    assert without_timing(first) == without_timing(second) and first["timing"]["latency_ms"]["median"] > 0
    for end in (".coco", "/d.mcap"):
        assert (tmp_path / f"a{end}").read_bytes() == (tmp_path / f"b{end}").read_bytes()
    assert first["model"]["sha256"] == hashlib.sha256(spotter.read_bytes()).hexdigest()
    assert (first["device"], first["precision"], first["protocol"]["resize"]) == ("cpu", "fp32", "letterbox")
    assert f"AP50 {first['metrics']['AP50']:.3f}" in printed and "precision 0.800, recall 0.800" in printed


def json_keys(value):
    """Yield the keys at any depth, apart from the class names under `counts`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key
            if key != "counts":
                yield from json_keys(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from json_keys(inner)


def test_every_key_of_the_json_is_documented(labelled_bag, model):
    result = result_of(
        "compare", labelled_bag, "--labels", GROUND_TRUTH, *model, "--score-thresh", 0.25, "--score-thresh", 0.99
    )
    quoted = " ".join(re.findall("`[^`]+`", (ROOT / "docs/results.md").read_text()))
    assert set(json_keys(result)) - set(re.findall(r"\w+", quoted)) == set()


def test_ap_uses_a_low_threshold_and_every_class_whatever_the_live_settings(tmp_path, model):
    images = folder_of(tmp_path / "images", {"a.png": scene(("yellow", 0, 0))})
    live = *model, "--score-thresh", 0.99, "--no-multi-label", "--max-detections", 1
    result = result_of("eval", images, "--labels", coco(tmp_path / "l", {"a.png": [("green", square(0))]}), *live)
    assert result["metrics"]["AP"] == pytest.approx(1) and result["metrics"]["working"]["recall"] == 0
    protocol = {"score_thresh": 0.001, "multi_label": True, "max_detections": 100, "working_thresh": 0.99}
    assert protocol.items() <= result["protocol"].items()


def test_without_labels_there_are_counts_and_timing_at_the_live_settings(tmp_path, model):
    result = result_of("eval", video(tmp_path / "clip.avi", 7), *model, "--report", tmp_path / "r.html")
    assert (result["metrics"], result["counts"], result["protocol"]["score_thresh"]) == ({}, {"green": 7}, 0.25)
    assert result["timing"]["latency_ms"]["p99"] > 0 and "there is no AP" in (tmp_path / "r.html").read_text()


def test_a_video_is_joined_to_mot_labels_by_frame_number(tmp_path, model):
    labels = mot(tmp_path, {n: [("green", square(n))] for n in range(7)})
    result = result_of("eval", video(tmp_path / "clip.avi", 6), "--labels", labels, *model)
    assert result["metrics"]["AP"] == pytest.approx(1) and result["labels"]["unmatched"] == ["frame number 7"]


def test_min_ap_sets_the_exit_status(labelled_bag, model, tmp_path):
    arguments = "eval", labelled_bag, "--labels", GROUND_TRUTH, *model, "--min-ap"
    ap = result_of(*arguments, 0)["metrics"]["AP"]
    command(*arguments, ap)
    assert "is below --min-ap" in command(*arguments, ap + 1e-4, "--json", tmp_path / "r.json", status=1).log
    assert (tmp_path / "r.json").exists()
    assert "needs --labels" in refusal("eval", labelled_bag, *model, "--min-ap", 0.1)
    assert "from 0 to 1" in refusal(*arguments, 50)
    empty = bags.humble(tmp_path / "empty", [*frames([0]), (GROUND_TRUTH, 1, boxes(stamp(0)))])
    flags = "--labels", GROUND_TRUTH, *model, "--report", tmp_path / "r.html", "--csv", tmp_path / "r.csv"
    assert "there is no AP" in command("eval", empty, *flags, "--min-ap", 0, status=1).log


def test_bad_outputs_are_refused_before_the_run(labelled_bag, spotter, tmp_path):
    labels = coco(tmp_path / "labels/l", {"a.png": []})
    for flags, message in (
        (("--json", labels), "is an input"),
        (("--report", labelled_bag), "is an input"),
        (("--csv", spotter, "--model", spotter), "is an input"),
        (("--save-bag", labelled_bag), "a bag is never replaced"),
        (("--json", tmp_path), "it is a folder"),
        (("--json", labelled_bag / "r.json"), "is no folder"),
        (("--json", tmp_path / "x", "--csv", tmp_path / "x"), "for two outputs"),
    ):
        assert message in refusal("eval", labelled_bag, "--labels", labels.parent, "--model", "absent.onnx", *flags)


def test_a_run_fails_rather_than_change_its_backend(saboteur, labelled_bag, spotter, tmp_path):
    saboteur.inject("error", backends="cudnn-fp16")
    log = refusal("eval", labelled_bag, "--model", spotter, "--json", tmp_path / "r.json", status=1)
    assert "CUDNN_STATUS_EXECUTION_FAILED" in log and "--precision" in log and not (tmp_path / "r.json").exists()
    assert result_of("eval", labelled_bag, "--model", spotter, "--precision", "fp32")["rung"] == "cudnn-fp32"


def test_a_terminal_gets_a_progress_bar_and_no_ros_is_imported(labelled_bag, model):
    our_end, its_end = pty.openpty()
    script = "import sys; sys.modules['rclpy'] = None; from jsk_dl_perception.cli.main import main; sys.exit(main())"
    process = start_python(
        "-c",
        script,
        "eval",
        labelled_bag,
        *model,
        stderr=its_end,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(its_end)
    shown = b""
    with suppress(OSError), open(our_end, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece
    assert "5 red" in process.communicate()[0] and b"run.mcap" in shown and b"5/5" in shown


def test_without_the_extra_the_error_names_it(shadow):
    shadow("sitecustomize", "import sys; sys.modules['rosbags'] = None")
    result = jsk_dl("eval", "x")
    assert result.returncode == 1 and "needs the `eval` extra, but rosbags is not installed" in result.stderr
