"""`jsk-dl compare`."""

import pytest

from support import bags
from support.bags import DETECTIONS, GROUND_TRUTH, boxes, frames, ground_truth, square, stamp
from support.labels import coco, folder_of
from support.scoring import command, refusal, result_of
from support.spotter import scene


def test_stretch_against_letterbox(tmp_path, model):
    left_edges = {f"{n}.png": 40 * n for n in range(8)}
    images = folder_of(
        tmp_path / "images", {name: scene(("red", x, 0), size=(320, 160)) for name, x in left_edges.items()}
    )
    labels = coco(
        tmp_path / "l", {name: [("red", [x, 0, x + 40, 40])] for name, x in left_edges.items()}, size=(320, 160)
    )
    arguments = "compare", images, "--labels", labels, *model, "--resize", "stretch", "--resize", "letterbox"
    result = result_of(*arguments, "--iou-thresh", 0.6)
    alone = result_of("eval", images, "--labels", labels, *model, "--resize", "stretch", "--iou-thresh", 0.6)
    assert result["a"]["metrics"] == alone["metrics"]
    assert [result[side]["protocol"]["resize"] for side in "ab"] == ["stretch", "letterbox"]
    # A stretched square fills two cells, each with an IoU of 0.5.
    assert alone["metrics"]["AP"] < 0.1
    assert result["difference"]["AP"]["value"] == pytest.approx(1 - alone["metrics"]["AP"])
    assert result["difference"]["AP"]["interval"][0] > 0.8 and len(result["disagreements"]) == 8
    assert result["disagreements"][0]["only_b"] == [
        {"label": "red", "score": pytest.approx(0.924, 1e-3), "box": square(0)}
    ]
    printed = command(*arguments).out
    assert "B is better" in printed and "B's median latency is" in printed


def recorded(topic, numbers, missed=()):
    """Return the messages of a node that finds each frame's square, apart from those of the `missed` frames."""
    records = []
    for number in numbers:
        found = [] if number in missed else [("red", square(number), 0.9)]
        records.append((topic, stamp(number), boxes(stamp(number), *found)))
    return records


def test_one_false_negative_in_a_stream_tells_nothing_and_many_do(tmp_path):
    numbers = range(100)
    others = recorded("/one", numbers, [7]) + recorded("/many", numbers, numbers[::3])
    path = bags.humble(tmp_path / "run", ground_truth(numbers) + recorded(DETECTIONS, numbers) + others)
    arguments = "compare", path, "--labels", GROUND_TRUTH, "--detections", DETECTIONS, "--detections"
    result = result_of(*arguments, "/one")
    assert [each["index"] for each in result["disagreements"]] == [7] and result["difference"]["blocks"] == 10
    low, high = result["difference"]["AP"]["interval"]
    assert low < result["difference"]["AP"]["value"] < high == 0
    assert result_of(*arguments, "/one")["difference"] == result["difference"]
    assert "A is better" in command(*arguments, "/many").out


def test_a_model_against_a_node_on_the_frames_that_both_answered(tmp_path, model):
    path = bags.humble(
        tmp_path / "run", frames(range(6)) + ground_truth(range(6)) + recorded(DETECTIONS, range(4), [1])
    )
    result = result_of(
        "compare", path, "--labels", GROUND_TRUTH, *model, "--detections", DETECTIONS, "--report", tmp_path / "r.html"
    )
    assert [result[side]["metrics"]["working"]["recall"] for side in "ab"] == [1, 0.75]
    assert result["a"]["frames"]["labelled"] == 4 and result["difference"]["AP"]["interval"] is None
    assert [(len(each["only_a"]), each["only_b"]) for each in result["disagreements"]] == [(1, [])]
    assert "too few labelled frames" in (tmp_path / "r.html").read_text()


def test_only_the_classes_that_both_have_are_compared(tmp_path, model):
    images = folder_of(tmp_path / "images", {"a.png": scene(("red", 0, 0), ("green", 40, 0))})
    labels = coco(tmp_path / "l", {"a.png": [("red", square(0)), ("green", square(9))]})
    result = result_of("compare", images, "--labels", labels, *model, "--classes", "", "--classes", "red")
    assert (result["difference"]["AP"]["value"], result["disagreements"]) == (0, [])


def test_what_cannot_be_compared_is_refused(tmp_path, model):
    start = "compare", bags.humble(tmp_path / "run", frames([0])), *model
    assert "A and B are the same" in refusal(*start)
    assert "given 3 times" in refusal(*start, *["--nms-thresh", 0.5] * 3)
    precisions = "--precision", "fp32", "--precision", "fp16"
    assert "precision fp16 cannot be compared" in refusal(*start, *precisions, status=1)
    result = result_of(*start, "--multi-label", "--no-multi-label")
    assert [result[side]["protocol"]["multi_label"] for side in "ab"] == [True, False] and result["difference"] is None
