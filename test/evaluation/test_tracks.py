"""`jsk-dl eval --track`, in scenes that any tracker follows alike: a square keeps its id until it times out."""

import csv
import json

import cv2
import numpy as np
import pytest

from support import bags, mot
from support.bags import CAMERA, DETECTIONS, GROUND_TRUTH
from support.label_tools import cvat_xml
from support.labels import write
from support.machine import shared
from support.scoring import command, refusal, result_of, without_timing
from support.sequences import LEFT, RIGHT, rows, write_images
from support.spotter import scene
from support.videos import video

TRACK = "--track", "--class-map", "person=red"
ALL = range(1, 7)
#: The square is gone for three frames.
WITH_A_GAP = [[LEFT]] * 3 + [[]] * 3 + [[LEFT]] * 3
SEEN = [1, 2, 3, 7, 8, 9]
#: HOTA, IDF1 and MOTA of six boxes of one object: under one id, and under two.
WHOLE = pytest.approx([1, 1, 1])
SPLIT = pytest.approx([0.5**0.5, 0.5, 5 / 6])


def figures(result):
    return [result["metrics"]["tracks"][key] for key in ("HOTA", "IDF1", "MOTA")]


def counts(result):
    return [result["metrics"]["tracks"][key] for key in ("objects", "misses", "false_alarms", "id_switches")]


@pytest.fixture
def two_squares(tmp_path):
    return write_images(tmp_path / "img1", [[LEFT, RIGHT]] * 6)


@pytest.fixture
def evaluate(tmp_path, model):
    """A function that scores the tracks in a recording against the text of a MOT file."""

    def run(recording, text, *flags, name="gt.txt"):
        return result_of("eval", recording, "--labels", write(tmp_path / name, text), *model, *TRACK, *flags)

    return run


def test_the_metrics_are_in_every_output_and_ap_stays_as_it_is(two_squares, tmp_path, model):
    labels = write(tmp_path / "gt.txt", rows(1, [1, 2, 3]) + rows(2, [4, 5, 6]) + rows(3, ALL, RIGHT))
    arguments = "eval", two_squares, "--labels", labels, *model, "--class-map", "person=red"
    outputs = "--json", tmp_path / "r.json", "--report", tmp_path / "r.html", "--csv", tmp_path / "r.csv"
    printed = command(*arguments, "--track", "--track-timeout", 3, *outputs).out
    result = json.loads((tmp_path / "r.json").read_text())

    assert figures(result) == pytest.approx([0.75**0.5, 0.75, 1])
    assert "tracks: HOTA 0.866  IDF1 0.750  MOTA 1.000  DetA 1.000  AssA 0.750  id switches 0" in printed
    assert "<b>0.866</b>HOTA" in (tmp_path / "r.html").read_text()
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert row["tracks_IDF1"] == "0.75"
    tracking = result["protocol"]["tracking"]
    assert tracking["evaluator"].startswith("motrics")
    assert (tracking["score_thresh"], tracking["track_timeout"]) == (0.25, 3)
    del result["metrics"]["tracks"]
    result["protocol"]["tracking"] = None
    assert without_timing(result) == without_timing(result_of(*arguments))


@pytest.mark.parametrize("flags", [(), ("--max-detections", 2, "--track-timeout", 0.1), ("--multi-label",)], ids=str)
def test_the_tracks_are_those_of_detect(flags, tmp_path, model):
    """AP has more boxes than these settings keep, and has yellow as both red and green."""
    clip = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 320))
    random = np.random.default_rng(0)
    for _ in range(16):
        squares = [("yellow", 40, 40), ("red", 160, 40), ("green", 40, 200), ("blue", 240, 240)]
        writer.write(scene(*(square for square in squares if random.random() < 0.7)))
    writer.release()
    command("detect", clip, *model, "--track", *flags, "--mot", tmp_path / "found.txt")
    found = mot.read_rows(tmp_path / "found.txt")

    one_class = "--class-map", "red=person,green=person,blue=person"
    labels = "--labels", tmp_path / "found.txt", "--unlabelled-is-empty", *one_class
    result = result_of("eval", clip, *labels, *model, "--track", *flags)
    assert figures(result) == WHOLE and counts(result) == [len(found), 0, 0, 0]
    assert len(found) > 10


@pytest.mark.parametrize(
    ("seqinfo", "flags", "expected"),
    [
        (None, (), WHOLE),
        (None, ("--frame-rate", 1), SPLIT),
        (None, ("--track-timeout", 0.1), SPLIT),
        ("\ufeff[Sequence]\r\nname=a\r\nimDir=img1\r\nframeRate = 1\r\n", (), SPLIT),
        ("[Sequence]\nframeRate=1\n", ("--frame-rate", 30), WHOLE),
        ("[Sequence]\nframeRate=1\n", ("--track-timeout", 5), WHOLE),
    ],
)
def test_a_sequence_folder_has_its_frame_rate(seqinfo, flags, expected, tmp_path, model):
    write_images(tmp_path / "img1", WITH_A_GAP)
    write(tmp_path / "gt/gt.txt", rows(1, SEEN, end="1,1,0.8"))
    write(tmp_path / "det/det.txt", rows(-1, SEEN, RIGHT))
    if seqinfo:
        (tmp_path / "seqinfo.ini").write_bytes(seqinfo.encode())
    assert figures(result_of("eval", tmp_path, "--labels", tmp_path, *model, *TRACK, *flags)) == expected


def test_seqinfo_is_an_input_and_a_bad_one_matters_only_to_tracking(two_squares, tmp_path, model):
    seqinfo = write(tmp_path / "seqinfo.ini", "frameRate=29,97")
    arguments = "eval", two_squares, "--labels", write(tmp_path / "gt.txt", rows(1, ALL)), *model, *TRACK[1:]
    assert "seqinfo.ini: frame_rate must be a number" in refusal(*arguments, "--track")
    assert "is an input" in refusal(*arguments, "--json", seqinfo)
    assert result_of(*arguments)["frames"]["labelled"] == 6


@pytest.mark.parametrize(
    ("stamps", "times", "expected"),
    [
        ([0, 1, 2, 3, 4, 5], [0, 1, 2, 100, 101, 102], WHOLE),
        ([0, 1, 2, 100, 101, 102], [0, 1, 2, 3, 4, 5], SPLIT),
        ([0, 1, 3, 2, 4, 5], [0, 1, 2, 3, 4, 5], WHOLE),
        ([10, 11, 12, 0, 1, 2], [0, 1, 2, 3, 4, 5], SPLIT),
        ([0] * 6, [0, 1, 2, 3, 4, 5], WHOLE),
        ([0] * 6, [0, 1, 2, 100, 101, 102], SPLIT),
    ],
    ids=["recorded late", "a pause", "a late frame", "a rewind", "no stamps", "a pause without stamps"],
)
def test_a_bag_is_tracked_at_the_times_that_a_node_would_use(stamps, times, expected, tmp_path, evaluate):
    records = [
        (CAMERA, bags.stamp(time), bags.compressed(scene(LEFT), bags.stamp(stamp)))
        for stamp, time in zip(stamps, times, strict=True)
    ]
    assert figures(evaluate(bags.mcap_file(tmp_path / "run", records), rows(1, ALL))) == expected


def test_a_frame_that_is_broken_or_unlabelled_is_not_scored_but_takes_its_time(tmp_path, evaluate):
    images = write_images(tmp_path / "img1", [[LEFT, RIGHT]] * 9)
    text = rows(1, [1, 9]) + rows(2, [1, 9], RIGHT)
    assert counts(evaluate(images, text, "--frame-rate", 1)) == [4, 0, 0, 0]
    assert counts(evaluate(images, text, "--unlabelled-is-empty")) == [4, 0, 14, 0]
    for number in (4, 5, 6):
        (images / f"{number:06d}.png").write_text("broken")
    assert counts(evaluate(images, text + rows(1, [5]), "--frame-rate", 1)) == [4, 0, 0, 2]


@pytest.mark.parametrize(
    ("name", "end", "false_alarms"),
    [
        ("MOT15/gt/gt.txt", "0,-4.1,7.3,0", 6),
        ("MOT17-02/gt/gt.txt", "0,1,0.1", 6),
        ("MOT17-02/gt/gt.txt", "0,3,1", 6),
        ("MOT17-02/gt/gt.txt", "0,6,1", 6),
        ("MOT17-02/gt/gt.txt", "0,7,1", 0),
        ("MOT17-02/gt/gt.txt", "0,12,1", 0),
        ("MOT20-01/gt/gt.txt", "0,6,1", 0),
    ],
)
def test_only_a_distractor_excuses_a_box_as_in_trackeval(name, end, false_alarms, two_squares, evaluate):
    never_found = rows(3, ALL, ("red", 120, 120), end)
    result = evaluate(two_squares, rows(1, ALL, end="1,1,0.5") + rows(2, ALL, RIGHT, end) + never_found, name=name)
    assert counts(result) == [6, 0, false_alarms, 0]


def test_a_box_that_reaches_outside_is_scored_as_it_was_labelled(tmp_path, evaluate):
    result = evaluate(write_images(tmp_path / "img1", [[LEFT]] * 2), "1,1,-59,1,100,40,1\n2,1,-59,1,100,40,1")
    assert counts(result) == [2, 2, 2, 0] and result["metrics"]["AP"] == pytest.approx(1)


def test_classes_are_scored_apart_and_may_each_count_ids_from_1(tmp_path, model):
    green = ("green", 240, 240)
    write_images(tmp_path / "img1", [[LEFT, green]] * 6)
    write(tmp_path / "gt/labels.txt", "\ufeffred\r\ngreen\r\nblue")
    text = rows(1, ALL, end="1,1,1.0") + rows(1, [1, 2, 3], green, "1,2,1.0") + rows(2, [4, 5, 6], green, "1,2,1.0")
    (tmp_path / "gt/gt.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = "eval", tmp_path, "--labels", tmp_path, *model, "--track"
    tracks = result_of(*arguments)["metrics"]["tracks"]
    assert {each["name"]: each["IDF1"] for each in tracks["per_class"]} == {"red": 1, "green": 0.5, "blue": None}
    assert tracks["IDF1"] == result_of(*arguments, "--class-map", "green=red")["metrics"]["tracks"]["IDF1"] == 0.75


def test_cvats_tracks_and_cocos_track_ids_are_read(tmp_path, model):
    images = write_images(tmp_path / "img1", [[LEFT]] * 6)
    box = '<box frame="{}" outside="0" xtl="0" ytl="0" xbr="40" ybr="40"/>'
    halves = ("".join(map(box.format, frames)) for frames in ([0, 1, 2], [3, 4, 5]))
    cvat = cvat_xml(tmp_path / "a.xml", "".join(f'<track label="red">{half}</track>' for half in halves))
    ids = [{"track_id": 0}] * 3 + [{"attributes": {"track_id": 1}}] * 3
    content = {
        "images": [{"id": -frame, "file_name": f"{frame:06d}.png"} for frame in ALL],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"image_id": -n, "category_id": 1, "bbox": [0, 0, 40, 40], **ids[n - 1]} for n in ALL],
    }
    for labels in (cvat, write(tmp_path / "coco.json", json.dumps(content))):
        result = result_of("eval", images, "--labels", labels, *model, "--track")
        assert figures(result) == pytest.approx([0.5**0.5, 0.5, 1])


def test_objects_without_an_id_among_tracks_are_ignored_and_counted(two_squares, evaluate):
    result = evaluate(two_squares, rows(1, ALL) + rows(-1, ALL, RIGHT) + rows("nan", [1], ("red", 120, 120)))
    assert figures(result) == WHOLE
    assert result["labels"]["problems"] == ["7 objects have no track id, and are ignored in scoring tracks"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (rows(-1, ALL), ["--track"], "--track needs track ids, and {} has none"),
        (rows(1, ALL) + rows(1, [4], RIGHT), ["--track"], "{}, frame number 4: 2 objects of class person share a"),
        (None, ["--track"], "--track needs --labels"),
        (rows(1, ALL), ["--track-thresh", 0.5], "--track-thresh needs --track"),
        (rows(1, ALL), ["--track-timeout", 0], "--track-timeout needs --track"),
        (rows(1, ALL), ["--track", "--frame-rate", 0], "frame_rate must be a number from"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_a_frame_is_read(text, flags, message, tmp_path, model):
    labels = ["--labels", write(tmp_path / "gt.txt", text)] if text else []
    log = refusal("eval", write(tmp_path / "broken.avi", "no video"), *labels, *model, *flags)
    assert message.format(tmp_path / "gt.txt") in log


def test_an_install_without_motrics_is_told_what_to_do(tmp_path, model, monkeypatch):
    monkeypatch.setattr("jsk_dl_perception.errors.find_spec", lambda name: name != "motrics")
    arguments = "eval", video(tmp_path / "a.avi", 1), "--labels", write(tmp_path / "gt.txt", rows(1, [1])), *model
    assert "the `eval` extra, but motrics is not installed" in refusal(*arguments, *TRACK, status=1)


def test_each_sequence_of_a_data_set_has_its_labels_and_its_tracker_and_resumes(tmp_path, model):
    sequences = [tmp_path / "train/a", tmp_path / "train/b/img1"]
    write_images(sequences[0] / "img1", [[LEFT]] * 6)
    write(tmp_path / "train/a/gt/gt.txt", rows(1, ALL))
    write_images(sequences[1], WITH_A_GAP)
    write(tmp_path / "train/b/gt/gt.txt", rows(1, SEEN))
    seqinfo = write(tmp_path / "train/b/seqinfo.ini", "frameRate=1")
    kept = tmp_path / "kept"
    arguments = "eval", *sequences, "--labels", tmp_path / "train", *model, "--checkpoints", kept, *TRACK[1:]
    assert "tracks" not in result_of(*arguments)["metrics"]

    result = result_of(*arguments, "--track")
    assert figures(result) == pytest.approx([0.75**0.5, 0.75, 11 / 12])
    assert [each["IDF1"] for each in result["metrics"]["tracks"]["per_source"]] == [1, 0.5]
    resumed = result_of(*arguments, "--track")
    assert resumed["timing"]["latency_ms"] == result["timing"]["latency_ms"]
    assert without_timing(resumed) == without_timing(result) and len(list(kept.iterdir())) == 4
    assert figures(result_of(*arguments, "--track", "--track-timeout", 5)) == WHOLE
    assert counts(result_of(*arguments, "--track", "--score-thresh", 0.99)) == [12, 12, 0, 0]
    seqinfo.write_text("frameRate=30")
    assert figures(result_of(*arguments, "--track")) == WHOLE


def test_each_folder_of_images_is_a_sequence(tmp_path, evaluate):
    for name in "ab":
        write_images(tmp_path / "images" / name, [[LEFT]] * 3)
    assert figures(evaluate(tmp_path / "images", rows(1, ALL))) == WHOLE


def test_a_packed_bag_keeps_the_tracks_and_the_flags(two_squares, tmp_path, model, evaluate):
    flagged = rows(3, [1, 2], RIGHT, "0,1,1") + rows(4, [3, 4, 5, 6], RIGHT, "0,7,1")
    expected = evaluate(two_squares, rows(0, [1, 2, 3]) + rows(1, [4, 5, 6]) + flagged)
    command("pack", two_squares, "--labels", tmp_path / "gt.txt", "-o", tmp_path / "packed.mcap")
    result = result_of("eval", tmp_path / "packed.mcap", "--labels", "/ground_truth/detections", *model, *TRACK)
    assert counts(result) == [6, 0, 2, 0] and figures(result) == figures(expected)


def recorded(tmp_path, ids):
    """Write a bag with one labelled track, and a node's detections of it under these ids."""
    records = []
    for number, node_id in enumerate(ids):
        at = bags.stamp(number)
        records.append((CAMERA, at, bags.compressed(scene(LEFT), at)))
        for topic, track_id in ((GROUND_TRUTH, "1"), (DETECTIONS, node_id)):
            message = bags.boxes(at, ("red", [0, 0, 40, 40], 0.9))
            message.detections[0].id = track_id
            records.append((topic, at, message))
    return bags.mcap_file(tmp_path / "run", records), "--labels", GROUND_TRUTH, "--detections", DETECTIONS, "--track"


def test_a_nodes_recorded_ids_are_scored(tmp_path):
    assert figures(result_of("eval", *recorded(tmp_path, ["7"] * 3 + ["cup-4f"] * 3))) == SPLIT
    arguments = "eval", *recorded(tmp_path, ["", "-1", "7", "7"])
    assert counts(result_of(*arguments)) == [4, 2, 0, 0]
    assert counts(result_of(*arguments, "--score-thresh", 0.95)) == [4, 4, 0, 0]
    assert "--track-thresh has no effect" in refusal(*arguments, "--track-thresh", 0.5)
    assert "record a node that tracks" in refusal("eval", *recorded(tmp_path, [""] * 2))


def test_compare_takes_a_trackers_setting_for_each_side(tmp_path, model):
    labels = write(tmp_path / "gt.txt", rows(1, SEEN))
    arguments = "compare", write_images(tmp_path / "img1", WITH_A_GAP), "--labels", labels, *model, *TRACK
    printed = command(*arguments, "--track-timeout", 0.1, "--track-timeout", "", "--report", tmp_path / "r.html").out
    assert "tracks of B less A: HOTA +0.2929, IDF1 +0.5000, MOTA +0.1667" in printed
    assert "<td>IDF1</td><td>0.500</td><td>1.000</td>" in (tmp_path / "r.html").read_text()


def test_a_model_is_compared_with_a_nodes_tracks(tmp_path, model):
    result = result_of("compare", *recorded(tmp_path, "777888"), *model, "--report", tmp_path / "r.html")
    assert (figures(result["a"]), figures(result["b"])) == (WHOLE, SPLIT)


@pytest.mark.extended
def test_a_real_clip_scores_what_motmetrics_gives_for_the_tracks_of_detect(tmp_path):
    pytest.importorskip("motmetrics", reason="scripts/env installs it")
    capture = cv2.VideoCapture(str(shared("data/video/vtest.avi")))
    images = tmp_path / "img1"
    images.mkdir()
    for number in range(1, 31):
        cv2.imwrite(str(images / f"{number}.jpg"), capture.read()[1])
    labels = shared("data/video/vtest.mot.txt")
    flags = ["--model", shared("models/onnx/yolox_nano.onnx"), "--device", "cpu", "--cpu-threads", 1]
    flags += ["--label-names", "coco", "--classes", "person", "--track", "--track-thresh", 0.4, "--frame-rate", 7]
    command("detect", images, *flags, "--mot", tmp_path / "found.txt")
    idf1, mota, _ = mot.score(mot.read_rows(labels), mot.read_rows(tmp_path / "found.txt"), range(1, 31))
    tracks = result_of("eval", images, "--labels", labels, *flags)["metrics"]["tracks"]
    assert tracks["IDF1"] == pytest.approx(idf1) and 0 < idf1 < 1
    # Where two boxes fit an object after a gap, motmetrics and TrackEval choose differently.
    assert tracks["MOTA"] == pytest.approx(mota, abs=0.03)
