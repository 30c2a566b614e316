"""The metrics, against pycocotools on random detections and against cases that are worked by hand."""

import json

import numpy as np
import pytest

from jsk_dl_perception.datasets.labels.reading import LabelSource
from jsk_dl_perception.datasets.recordings import find_recordings
from jsk_dl_perception.evaluation.evaluate import Plan, evaluate
from jsk_dl_perception.evaluation.export import save_coco
from jsk_dl_perception.evaluation.inference.executor import LocalExecutor
from jsk_dl_perception.evaluation.sources import DetectionSource, RecordedDetections
from jsk_dl_perception.metrics.bootstrap import weighted_ap
from support import bags
from support.bags import DETECTIONS, GROUND_TRUTH, boxes, stamp
from support.labels import coco
from support.scoring import coco_metrics, pycocotools_metrics, result_of

NAMES = ["a", "b", "c", "never seen"]
FRAME_COUNT = 30
BUSY_FRAME = 6


def random_case(folder, seed):
    """Write a bag of detections and its COCO labels, and return their paths.

    They have crowds, every size, equal scores, and more than 100 detections of a class in one frame.
    """
    rng = np.random.default_rng(seed)
    score_digits = 1 + seed % 2

    def random_box():
        corner = rng.integers(0, 150, 2)
        size = rng.choice([8, 32, 60, 96, 150], 2)
        return [*corner.tolist(), *(corner + size).tolist()]

    def random_object():
        entry = NAMES[rng.integers(4)], random_box()
        return (*entry, "crowd") if rng.random() < 0.1 else entry

    annotations = {}
    records = []
    for number in range(FRAME_COUNT):
        objects = [random_object() for _ in range(number % 7)]
        near = [(name, np.add(box, rng.normal(0, 2.5, 4))) for name, box, *_ in objects * 2 if name != "never seen"]
        far = [(NAMES[rng.integers(3)], random_box()) for _ in range(130 if number == BUSY_FRAME else 4)]
        if number == BUSY_FRAME:
            far = [(NAMES[0], box) for _, box in far]
        found = [(name, box, round(rng.random(), score_digits)) for name, box in near + far]
        annotations[f"{stamp(number)}.png"] = objects
        records.append((DETECTIONS, stamp(number), boxes(stamp(number), *found)))
    return bags.humble(folder / "run", records), coco(folder / "labels", annotations, NAMES)


@pytest.mark.parametrize("seed", range(4))
def test_the_coco_metrics_are_those_of_pycocotools_on_the_saved_detections(seed, tmp_path, monkeypatch):
    if seed > 1:
        # Take the path that a long recording takes.
        monkeypatch.setattr("jsk_dl_perception.metrics.coco._MANY_DETECTIONS", 20)
    path, labels = random_case(tmp_path, seed)
    saved = tmp_path / "found.json"
    result = result_of("eval", path, "--detections", DETECTIONS, "--labels", labels, "--save-coco", saved)
    assert coco_metrics(result) == pytest.approx(pycocotools_metrics(labels, saved), abs=1e-12)
    assert 0.02 < result["metrics"]["AP"] < result["metrics"]["AP50"] < 0.9


def test_a_resample_has_the_ap_of_a_data_set_with_those_frames_repeated(tmp_path):
    path, labels = random_case(tmp_path, 1)
    plan = Plan(find_recordings([str(path)]), labels=[LabelSource(labels)])
    result = evaluate(plan, DetectionSource(LocalExecutor(), RecordedDetections(LabelSource(None, DETECTIONS)), 0.25))
    # Equal scores would be ordered differently in the copy.
    scores = result.source.runs[0].detections["score"]
    scores += np.linspace(1e-3, 0, len(scores), dtype=np.float32)
    result.score(result.ground_truth, result.classes)
    save_coco(tmp_path / "found.json", result)
    weights = np.random.default_rng(0).integers(0, 4, FRAME_COUNT).astype(np.uint8)
    times = dict(zip(result.ground_truth.image_ids, weights.tolist(), strict=True))
    content = json.loads(labels.read_text())

    def repeated(entries, key):
        """Return each entry once for each copy of its image, whose id is under `key`."""
        return [entry | {key: 10 * entry[key] + copy} for entry in entries for copy in range(times[entry[key]])]

    content["images"] = repeated(content["images"], "id")
    annotations = repeated(content["annotations"], "image_id")
    content["annotations"] = [entry | {"id": number} for number, entry in enumerate(annotations, 1)]
    labels.write_text(json.dumps(content))
    found = repeated(json.loads((tmp_path / "found.json").read_text()), "image_id")
    (tmp_path / "found.json").write_text(json.dumps(found))
    sample = result.scores.matches.bootstrap_sample(blocks=np.arange(FRAME_COUNT))
    (aps,) = weighted_ap(sample, weights[None])
    assert [aps.mean(), aps[0]] == pytest.approx(pycocotools_metrics(labels, tmp_path / "found.json")[:2], abs=1e-12)


def one_frame(folder, objects, found, *flags):
    """Return the result of scoring one frame's detections."""
    records = [(GROUND_TRUTH, 1, boxes(1, *objects)), (DETECTIONS, 1, boxes(1, *found))]
    path = bags.humble(folder / "run", records)
    return result_of("eval", path, "--labels", GROUND_TRUTH, "--detections", DETECTIONS, *flags)


def cell(number):
    """Return one of a row of boxes that do not overlap."""
    return [50 * number, 0, 50 * number + 40, 40]


def test_a_case_worked_by_hand(tmp_path):
    # In order of score: a true positive, a duplicate of it, two true positives, and two boxes on nothing.
    found = [("a", cell(n), score) for n, score in ((0, 0.9), (0, 0.8), (1, 0.7), (2, 0.6), (8, 0.4), (9, 0.1))]
    metrics = one_frame(tmp_path, [("a", cell(n)) for n in range(5)], found, "--score-thresh", 0.65)["metrics"]
    # Precision is 1 up to a recall of 0.2, and 3/4 up to 0.6.
    expected = {"all_points": 0.2 + 0.4 * 0.75, "11_points": (3 + 4 * 0.75) / 11, "101_points": (21 + 40 * 0.75) / 101}
    assert metrics["voc"] == pytest.approx(expected)
    counts = {"hits": 2, "misses": 3, "false_alarms": 1}
    assert metrics["working"] == {"score_thresh": 0.65, "precision": 2 / 3, "recall": 0.4, "f1": 0.5, **counts}
    assert (metrics["best_f1"]["score_thresh"], metrics["best_f1"]["f1"]) == (0.5, pytest.approx(2 / 3))


def test_the_confusion_matrix(tmp_path):
    objects = [("cat", cell(0)), ("cat", cell(1)), ("cat", cell(2)), ("dog", cell(3))]
    found = [("dog", cell(0), 0.9), ("cat", cell(0), 0.5), ("dog", cell(1), 0.8), ("cat", cell(2), 0.1)]
    confusion = one_frame(tmp_path, objects, found)["metrics"]["confusion"]
    assert confusion == {"classes": ["cat", "dog"], "matrix": [[1, 1, 1], [0, 0, 1], [0, 1, 0]]}


def test_a_node_that_finds_nothing_scores_zero(tmp_path):
    metrics = one_frame(tmp_path, [("a", cell(0))], [])["metrics"]
    assert (metrics["AP"], metrics["APl"], metrics["best_f1"], metrics["working"]["precision"]) == (0, None, None, None)
