"""`jsk-dl eval`: its protocol, its outputs, its gate, and detections that another node recorded."""

import csv
import hashlib
import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from html.parser import HTMLParser

import pytest
from mcap.reader import make_reader

from support import bags
from support.bags import FOUND, TRUTH, boxes, frames, square, stamp, truth
from support.labels import coco, folder_of, mot
from support.machine import ROOT, jsk_dl, start_python
from support.scoring import command, refusal, result_of, timeless
from support.spotter import scene
from support.videos import video


@pytest.fixture
def bag(tmp_path):
    """Four of its five objects can be found."""
    absent = (TRUTH, stamp(4), boxes(stamp(4), ("red", square(30))))
    return bags.mcap_file(tmp_path / "run", [*frames(range(5)), *truth(range(4)), absent])


def test_the_json_says_what_ran_and_two_runs_differ_only_in_timing(bag, spotter, model, tmp_path):
    for name in "ab":
        outputs = "--json", tmp_path / f"{name}.json", "--save-coco", tmp_path / f"{name}.coco"
        printed = command(
            "eval", bag, "--labels", TRUTH, *model, *outputs, "--save-bag", tmp_path / name / "d.mcap"
        ).out
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in "ab")
    assert timeless(first) == timeless(second) and first["timing"]["latency_ms"]["median"] > 0
    for end in (".coco", "/d.mcap"):
        assert (tmp_path / f"a{end}").read_bytes() == (tmp_path / f"b{end}").read_bytes()
    assert first["model"]["sha256"] == hashlib.sha256(spotter.read_bytes()).hexdigest()
    assert (first["device"], first["precision"], first["protocol"]["resize"]) == ("cpu", "fp32", "letterbox")
    assert f"AP50 {first['metrics']['AP50']:.3f}" in printed and "precision 0.800, recall 0.800" in printed


def test_every_key_of_the_json_is_documented(bag, model):
    def keys(value):
        if isinstance(value, dict):
            return {*value, *(key for name, inner in value.items() if name != "counts" for key in keys(inner))}
        return {key for inner in value for key in keys(inner)} if isinstance(value, list) else set()

    result = result_of("compare", bag, "--labels", TRUTH, *model, "--score-thresh", 0.25, "--score-thresh", 0.99)
    quoted = " ".join(re.findall("`[^`]+`", (ROOT / "docs/results.md").read_text()))
    assert keys(result) - set(re.findall(r"\w+", quoted)) == set()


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


def test_the_gate(bag, model, tmp_path):
    arguments = "eval", bag, "--labels", TRUTH, *model, "--min-ap"
    ap = result_of(*arguments, 0)["metrics"]["AP"]
    command(*arguments, ap)
    assert "is below --min-ap" in command(*arguments, ap + 1e-4, "--json", tmp_path / "r.json", status=1).log
    assert (tmp_path / "r.json").exists()
    assert "needs --labels" in refusal("eval", bag, *model, "--min-ap", 0.1)
    assert "from 0 to 1" in refusal(*arguments, 50)
    empty = bags.humble(tmp_path / "empty", [*frames([0]), (TRUTH, 1, boxes(stamp(0)))])
    flags = "--labels", TRUTH, *model, "--report", tmp_path / "r.html", "--csv", tmp_path / "r.csv"
    assert "there is no AP" in command("eval", empty, *flags, "--min-ap", 0, status=1).log


def test_saved_detections_score_as_the_model_did(bag, model, tmp_path):
    saved = tmp_path / "found.mcap"
    direct = result_of("eval", bag, "--labels", TRUTH, *model, "--save-bag", saved)
    with saved.open("rb") as file:
        kinds = [schema.name for schema, _, _ in make_reader(file).iter_messages()]
    assert kinds == ["vision_msgs/msg/LabelInfo", *["vision_msgs/msg/Detection2DArray"] * 5]
    for source, labels, where in ((bag, TRUTH, saved), (saved, f"{bag}:{TRUTH}", "/detector/detections")):
        again = result_of("eval", source, "--labels", labels, "--detections", where)
        assert again["metrics"] == direct["metrics"] and again["model"] is None


def test_frames_that_another_node_dropped_are_skipped_unless_it_is_silent_on_empty_ones(tmp_path):
    found = [(FOUND, stamp(9), boxes(stamp(n), ("1", square(n), 0.9))) for n in (0, 2)]
    path = bags.ros1(tmp_path / "run", frames(range(4)) + truth(range(4)) + found)
    arguments = "eval", path, "--labels", TRUTH, "--detections", FOUND, "--label-names", "blue,red"
    result = result_of(*arguments)
    assert (result["frames"]["skipped"], result["metrics"]["working"]["recall"]) == (2, 1)
    assert result_of(*arguments, "--unanswered-is-empty")["metrics"]["working"]["recall"] == 0.5
    assert "name them with --label-names" in refusal(*arguments[:-2])
    assert "--model has no effect" in refusal(*arguments, "--model", "yolox-s")
    late = bags.humble(tmp_path / "late", [*frames([0]), (FOUND, 1, boxes(stamp(0) + 5))])
    assert "must copy each image's header" in refusal("eval", late, "--detections", FOUND)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src") or name.startswith("on")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_one_file_that_shows_the_mistakes(bag, model, tmp_path):
    command("eval", bag, "--labels", TRUTH, *model, "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert len(page.links) == 2 and all(link.startswith("data:image/jpeg;base64,/9j/") for link in page.links)
    assert page.texts.count("run.mcap frame 4, stamp 1700000000.400000000") == 2
    assert {"missed red", "red 0.92", "Timeline", "Confusion"} <= set(page.texts) and "polyline" in page.tags


def test_odd_names_stay_text_in_reports_tables_and_paths(tmp_path, model):
    names = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "../../up"]
    file = '"><script>{0}.png'
    (tmp_path / "names.txt").write_text("\n".join(names))
    images = folder_of(tmp_path / "images", {file: scene(("red", 0, 0), ("green", 80, 0), ("blue", 160, 0))})
    labels = coco(tmp_path / "l", {file: [(name, square(20)) for name in names], "../../<script>.png": []}, names)
    model = (*model, "--label-names", tmp_path / "names.txt")
    out = tmp_path / "a/b/out"
    command("eval", images, "--labels", labels, *model, "--report", out / "eval.html", "--csv", out / "classes.csv")
    command("compare", images, *model, "--score-thresh", 0.99, "--score-thresh", 0.5, "--report", out / "compare.html")
    for page in map(Page, (out / "eval.html", out / "compare.html")):
        assert "script" not in page.tags and file in page.texts and any(names[0] in text for text in page.texts)
    with (out / "classes.csv").open() as table:
        assert [row["name"] for row in csv.DictReader(table)] == [names[0], f"'{names[1]}", names[2]]
    path = bags.humble(
        tmp_path / "run", [("/../../../x", 1, bags.compressed(scene(("red", 0, 0)), 1, "../../../y.png"))]
    )
    before = set(tmp_path.rglob("*"))
    command("extract", path, "-o", out / "voc", "--format", "voc", *model)
    made = {str(path.relative_to(out)) for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    assert made == {"voc/JPEGImages/x_0_000000001.png", "voc/Annotations/x_0_000000001.xml", "voc/class_names.txt"}
    assert result_of("eval", path, "--labels", out / "voc", *model)["metrics"]["AP"] == pytest.approx(1)


def test_bad_outputs_are_refused_before_the_run(bag, spotter, tmp_path):
    labels = coco(tmp_path / "labels/l", {"a.png": []})
    for flags, message in (
        (("--json", labels), "is an input"),
        (("--report", bag), "is an input"),
        (("--csv", spotter, "--model", spotter), "is an input"),
        (("--save-bag", bag), "a bag is never replaced"),
        (("--json", tmp_path), "it is a folder"),
        (("--json", bag / "r.json"), "is no folder"),
        (("--json", tmp_path / "x", "--csv", tmp_path / "x"), "for two outputs"),
    ):
        assert message in refusal("eval", bag, "--labels", labels.parent, "--model", "absent.onnx", *flags)


def test_a_run_fails_rather_than_change_its_rung(saboteur, bag, spotter, tmp_path):
    saboteur.spoil("error", rungs="cudnn-fp16")
    log = refusal("eval", bag, "--model", spotter, "--json", tmp_path / "r.json", status=1)
    assert "CUDNN_STATUS_EXECUTION_FAILED" in log and "--precision" in log and not (tmp_path / "r.json").exists()
    assert result_of("eval", bag, "--model", spotter, "--precision", "fp32")["rung"] == "cudnn-fp32"


def test_a_terminal_gets_a_progress_bar_and_no_ros_is_imported(bag, model):
    ours, theirs = pty.openpty()
    script = "import sys; sys.modules['rclpy'] = None; from jsk_dl_perception.cli.main import main; sys.exit(main())"
    process = start_python(
        "-c", script, "eval", bag, *model, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece
    assert "5 red" in process.communicate()[0] and b"run.mcap" in shown and b"5/5" in shown


def test_without_the_extra_the_error_names_it(shadow):
    shadow("sitecustomize", "import sys; sys.modules['rosbags'] = None")
    result = jsk_dl("eval", "x")
    assert result.returncode == 1 and "needs the `eval` extra, but rosbags is not installed" in result.stderr
