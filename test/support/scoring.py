"""Running commands in the test's own process, and scoring their outputs with other tools."""

import io
import json
import logging
from contextlib import redirect_stdout
from itertools import product
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from xml.etree import ElementTree

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jsk_dl_perception.cli.main import build_parser, parse_and_run

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
KEYPOINT_METRICS = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")
_VOC_SPELLINGS = {
    "airplane": "aeroplane",
    "motorcycle": "motorbike",
    "couch": "sofa",
    "tv": "tvmonitor",
    "dining table": "diningtable",
    "potted plant": "pottedplant",
}


def command(*arguments, status=0):
    """Run `jsk-dl`, check its exit status, and return what it printed as `out` and what it logged as `log`."""
    # Once `launch` is imported, the package's loggers no longer reach the root.
    ours = (each for name, each in logging.root.manager.loggerDict.items() if name.startswith("jsk_dl_perception"))
    # Asking for a placeholder by name would make it such a logger, and cut off those below it for later tests.
    loggers = [logging.root, *(each for each in ours if isinstance(each, logging.Logger))]
    handler = BufferingHandler(10_000)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()) as out:
            exit_status = parse_and_run(list(map(str, arguments)), build_parser)
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    log = "\n".join(record.getMessage() for record in dict.fromkeys(handler.buffer))
    assert exit_status == status, log
    return SimpleNamespace(out=out.getvalue(), log=log)


def result_of(*arguments, status=0):
    """Run a command, and return its JSON result."""
    return json.loads(command(*arguments, "--json", "-", status=status).out)


def refusal(*arguments, status=2):
    """Run a command that must fail and print nothing, and return its log."""
    outcome = command(*arguments, status=status)
    assert outcome.out == ""
    return outcome.log


def without_timing(result):
    """Return the part of a result that is the same in every run."""
    return {key: value for key, value in result.items() if key != "timing"}


def tp_fn_fp(result):
    """Return a result's true positives, false negatives and false positives at the operating threshold."""
    return [result["metrics"]["working"][key] for key in ("hits", "misses", "false_alarms")]


def coco_metrics(result, shape=None):
    """Return a result's COCO metrics, of its boxes or of a kind of shape, as pycocotools lists them."""
    metrics = result["metrics"][shape] if shape else result["metrics"]
    keys = KEYPOINT_METRICS if shape == "keypoints" else COCO_METRICS
    return [-1 if metrics[key] is None else metrics[key] for key in keys]


def pycocotools_metrics(labels, detections, iou_type="bbox", **params):
    """Return the metrics that pycocotools computes from a label file and a results file."""
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(labels))
        ground_truth.dataset.setdefault("info", {})
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(detections)), iou_type)
        vars(evaluation.params).update(params)
        return _evaluate(evaluation)


def _evaluate(evaluation):
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats.tolist()


class _RotatedEvaluation(COCOeval):
    """pycocotools on OpenCV's overlaps of convex `corners`, with objects that are `difficult` ignored."""

    def _prepare(self):
        super()._prepare()
        for entries in self._gts.values():
            for entry in entries:
                entry["ignore"] = entry["difficult"]

    def computeIoU(self, image_id, category_id):
        found = sorted(self._dts[image_id, category_id], key=lambda entry: -entry["score"])[:100]
        objects = self._gts[image_id, category_id]
        ious = np.zeros((len(found), len(objects)))
        for (row, one), (column, other) in product(enumerate(found), enumerate(objects)):
            shared, _ = cv2.intersectConvexConvex(one["corners"], other["corners"])
            ious[row, column] = shared / (one["area"] + other["area"] - shared)
        return ious


def rotated_metrics(dota_folder, detections):
    """Return COCO's twelve metrics for a folder of DOTA's text files and a --save-coco file of oriented boxes."""
    objects = []
    for file in sorted(dota_folder.glob("*.txt")):
        for *numbers, name, difficult in (line.split() for line in file.read_text().splitlines() if ":" not in line):
            corners = np.array(numbers, np.float32).reshape(4, 2)
            entry = {"image_id": file.stem, "category_id": name.replace("-", " "), "corners": corners}
            objects.append(entry | {"area": cv2.contourArea(corners), "difficult": int(difficult), "iscrowd": 0})
    found = []
    for entry in json.loads(detections.read_text()):
        x, y, width, height, angle = entry["oriented_box"]
        corners = cv2.boxPoints(((x, y), (width, height), np.degrees(angle)))
        ids = {"image_id": entry["image"].rpartition(".")[0], "category_id": entry["category"]}
        found.append(ids | {"corners": corners, "area": width * height, "score": entry["score"]})
    datasets = [COCO(), COCO()]
    with redirect_stdout(io.StringIO()):
        for dataset, entries in zip(datasets, (objects, found), strict=True):
            dataset.dataset = {
                "images": [{"id": file.stem} for file in dota_folder.glob("*.txt")],
                "categories": [{"id": entry["category_id"]} for entry in objects],
                "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
            }
            dataset.createIndex()
        return _evaluate(_RotatedEvaluation(*datasets, "bbox"))


def read_voc_pairs(annotations, detections):
    """Read a folder of VOC files and a --save-coco file. Return the class names, and a pair of arrays for each image.

    The first has rows of box, class and difficult, and the second of box, class and score, in VOC's pixels from 1.
    """
    elements = {file.stem: ElementTree.parse(file).findall("object") for file in sorted(annotations.glob("*.xml"))}
    names = sorted({element.findtext("name") for of_image in elements.values() for element in of_image})
    objects = {stem: [] for stem in elements}
    found = {stem: [] for stem in elements}
    for stem, of_image in elements.items():
        for element in of_image:
            box = [float(element.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
            objects[stem].append([*box, names.index(element.findtext("name")), int(element.findtext("difficult"))])
    for entry in json.loads(detections.read_text()):
        x, y, width, height = entry["bbox"]
        name = _VOC_SPELLINGS.get(entry["category"], entry["category"])
        if name in names:
            stem = entry["image"].rpartition(".")[0]
            found[stem].append([x + 1, y + 1, x + width, y + height, names.index(name), entry["score"]])
    return names, [(np.reshape(objects[stem], (-1, 6)), np.reshape(found[stem], (-1, 6))) for stem in elements]
