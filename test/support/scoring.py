"""The commands on recordings, run in the test's own process, and other tools' figures for their outputs."""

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

from jsk_dl_perception.cli.main import _parser, _run

TWELVE = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_VOC_SPELLINGS = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"}
_VOC_SPELLINGS |= {"dining table": "diningtable", "potted plant": "pottedplant"}


def command(*arguments, status=0):
    """What it printed as `out`, and logged as `log`."""
    # Once `launch` is imported, the package's loggers no longer reach the root.
    ours = (each for name, each in logging.root.manager.loggerDict.items() if name.startswith("jsk_dl_perception"))
    # Asking for a placeholder by name would make it such a logger, and cut off those below it for later tests.
    loggers = [logging.root, *(each for each in ours if isinstance(each, logging.Logger))]
    handler = BufferingHandler(10_000)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()) as out:
            found = _run(list(map(str, arguments)), _parser)
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    log = "\n".join(record.getMessage() for record in dict.fromkeys(handler.buffer))
    assert found == status, log
    return SimpleNamespace(out=out.getvalue(), log=log)


def result_of(*arguments, status=0):
    return json.loads(command(*arguments, "--json", "-", status=status).out)


def refusal(*arguments, status=2):
    outcome = command(*arguments, status=status)
    assert outcome.out == ""
    return outcome.log


def timeless(result):
    return {key: value for key, value in result.items() if key != "timing"}


def twelve(result):
    return [-1 if result["metrics"][key] is None else result["metrics"][key] for key in TWELVE]


def by_pycocotools(labels, detections):
    with redirect_stdout(io.StringIO()):
        truth = COCO(str(labels))
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(str(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


def read_voc_pairs(annotations, detections):
    """For each image, rows of box, class and difficult, and of box, class and score, in VOC's pixels from 1."""
    files = sorted(annotations.glob("*.xml"))
    objects = {file.stem: ElementTree.parse(file).findall("object") for file in files}
    names = sorted({each.findtext("name") for found in objects.values() for each in found})
    pairs = {stem: ([], []) for stem in objects}
    for stem, found in objects.items():
        for each in found:
            box = [float(each.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
            pairs[stem][0].append([*box, names.index(each.findtext("name")), int(each.findtext("difficult"))])
    for entry in json.loads(detections.read_text()):
        x, y, width, height = entry["bbox"]
        name = _VOC_SPELLINGS.get(entry["category"], entry["category"])
        if name in names:
            row = [x + 1, y + 1, x + width, y + height, names.index(name), entry["score"]]
            pairs[entry["image"].rpartition(".")[0]][1].append(row)
    return names, [tuple(np.array(rows).reshape(-1, 6) for rows in pair) for pair in pairs.values()]
