"""Writing a model's detections as pre-labels, into a new folder or beside the labels that one has.

They are marked as model-labelled, so that nobody takes agreement with that model for accuracy.
"""

from jsk_dl_perception.evaluation.prelabels.base import PrelabelWriter
from jsk_dl_perception.evaluation.prelabels.coco import CocoPrelabelWriter
from jsk_dl_perception.evaluation.prelabels.labelme import LabelmePrelabelWriter
from jsk_dl_perception.evaluation.prelabels.voc import VocPrelabelWriter
from jsk_dl_perception.evaluation.prelabels.yolo import YoloPrelabelWriter

__all__ = ["WRITERS", "CocoPrelabelWriter", "PrelabelWriter", "VocPrelabelWriter"]

WRITERS: dict[str, type[PrelabelWriter]] = {
    "coco": CocoPrelabelWriter,
    "voc": VocPrelabelWriter,
    "yolo": YoloPrelabelWriter,
    "labelme": LabelmePrelabelWriter,
}
