"""Running commands in the test's own process, and scoring their outputs with other tools."""

import io
import json
import logging
from contextlib import redirect_stdout
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jsk_dl_perception.cli.main import build_parser, parse_and_run

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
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


def coco_metrics(result):
    """Return a result's twelve COCO metrics as pycocotools lists them."""
    return [-1 if result["metrics"][key] is None else result["metrics"][key] for key in COCO_METRICS]


def pycocotools_metrics(labels, detections):
    """Return the twelve metrics that pycocotools computes from a label file and a results file."""
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(labels))
        ground_truth.dataset.setdefault("info", {})
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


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
