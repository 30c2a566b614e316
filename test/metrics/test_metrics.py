"""The figures for random detections, beside other implementations and cases that are worked by hand."""

import json

import numpy as np
import pytest

from support import bags
from support.bags import FOUND, TRUTH, boxes, stamp
from support.labels import coco
from support.scoring import by_pycocotools, result_of, twelve

NAMES = ["a", "b", "c", "never seen"]


def random_case(folder, seed, count=30):
    """Crowds, every size, equal scores, and more than 100 detections of a class in one frame."""
    chance = np.random.default_rng(seed)
    sheets = {}
    records = []

    def box():
        corner = chance.integers(0, 150, 2)
        return [*corner.tolist(), *(corner + chance.choice([8, 32, 60, 96, 150], 2)).tolist()]

    for number in range(count):
        objects = [(NAMES[chance.integers(4)], box(), *["crowd"] * (chance.random() < 0.1)) for _ in range(number % 7)]
        near = [(name, np.add(at, chance.normal(0, 2.5, 4))) for name, at, *_ in objects * 2 if name != NAMES[3]]
        far = [(NAMES[chance.integers(3) * (number != 6)], box()) for _ in range(130 if number == 6 else 4)]
        found = [(name, at, round(chance.random(), 1 + seed % 2)) for name, at in near + far]
        sheets[f"{stamp(number)}.png"] = objects
        records.append((FOUND, stamp(number), boxes(stamp(number), *found)))
    return bags.humble(folder / "run", records), coco(folder / "labels", sheets, NAMES)


@pytest.mark.parametrize("seed", range(4))
def test_the_twelve_are_those_of_pycocotools_on_the_saved_detections(seed, tmp_path, monkeypatch):
    if seed > 1:
        # The ways for a long recording.
        monkeypatch.setattr("jsk_dl_perception.metrics.coco._BOXES_PER_BATCH", 20)
        monkeypatch.setattr("jsk_dl_perception.metrics.coco._MANY_DETECTIONS", 20)
    path, labels = random_case(tmp_path, seed)
    saved = tmp_path / "found.json"
    result = result_of("eval", path, "--detections", FOUND, "--labels", labels, "--save-coco", saved)
    assert twelve(result) == pytest.approx(by_pycocotools(labels, saved), abs=1e-12)
    assert 0.02 < result["metrics"]["AP"] < result["metrics"]["AP50"] < 0.9


def test_a_resample_has_the_ap_of_a_data_set_with_those_frames_repeated(tmp_path):
    from jsk_dl_perception.datasets.labels.reading import LabelSource
    from jsk_dl_perception.datasets.recordings import find_recordings
    from jsk_dl_perception.evaluation.export.results import save_coco
    from jsk_dl_perception.evaluation.inference.executor import LocalExecutor
    from jsk_dl_perception.evaluation.plan import Plan
    from jsk_dl_perception.evaluation.result import evaluate
    from jsk_dl_perception.evaluation.sources import DetectionSource, Recorded
    from jsk_dl_perception.metrics.bootstrap import weighted_ap

    path, labels = random_case(tmp_path, 1)
    plan = Plan(find_recordings([str(path)]), labels=[LabelSource(labels)])
    result = evaluate(plan, DetectionSource(LocalExecutor(), Recorded(LabelSource(None, FOUND)), 0.25))
    # Equal scores would be ordered differently in the copy.
    scores = result.side.runs[0].detections["score"]
    scores += np.linspace(1e-3, 0, len(scores), dtype=np.float32)
    result.score(result.truth, result.classes)
    save_coco(tmp_path / "found.json", result)
    weights = np.random.default_rng(0).integers(0, 4, 30).astype(np.uint8)
    times = dict(zip(result.truth.image_ids, weights.tolist(), strict=True))
    content = json.loads(labels.read_text())

    def repeated(entries, key):
        return [entry | {key: 10 * entry[key] + copy} for entry in entries for copy in range(times[entry[key]])]

    content["images"] = repeated(content["images"], "id")
    content["annotations"] = [
        each | {"id": n} for n, each in enumerate(repeated(content["annotations"], "image_id"), 1)
    ]
    labels.write_text(json.dumps(content))
    found = repeated(json.loads((tmp_path / "found.json").read_text()), "image_id")
    (tmp_path / "found.json").write_text(json.dumps(found))
    (aps,) = weighted_ap(result.marks.bootstrap_sample(np.arange(30)), weights[None])
    assert [aps.mean(), aps[0]] == pytest.approx(by_pycocotools(labels, tmp_path / "found.json")[:2], abs=1e-12)


def one_frame(folder, objects, found, *flags):
    records = [(TRUTH, 1, boxes(1, *objects)), (FOUND, 1, boxes(1, *found))]
    return result_of("eval", bags.humble(folder / "run", records), "--labels", TRUTH, "--detections", FOUND, *flags)


def cell(number):
    return [50 * number, 0, 50 * number + 40, 40]


def test_a_case_worked_by_hand(tmp_path):
    # In order of score: a hit, a second box on the same object, two hits, and two boxes on nothing.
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


def test_a_node_that_finds_nothing_scores_nought(tmp_path):
    metrics = one_frame(tmp_path, [("a", cell(0))], [])["metrics"]
    assert (metrics["AP"], metrics["APl"], metrics["best_f1"], metrics["working"]["precision"]) == (0, None, None, None)
