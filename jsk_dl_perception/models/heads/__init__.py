"""The heads of ONNX exports: how each is recognised, and the nodes that turn its outputs into boxes and scores.

To add a head, subclass `Head` (base.py; `YoloV8` in yolo.py is an example), list the class in `HEADS` below, and list
its name in `HEAD_NAMES` (models/descriptor.py).

To give a head another per-box output, return it from `decode` in `Decoded.extras`. Nothing else has to change for it to
reach `Detections.extras` on either engine, also with `match_aspect`, through an export and after quantising.
"""

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.heads.base import Export, Head
from jsk_dl_perception.models.heads.detr import Detr, RtDetr
from jsk_dl_perception.models.heads.end_to_end import EndToEnd
from jsk_dl_perception.models.heads.ssd import Ssd, TfDetectionApi, TfliteSsd
from jsk_dl_perception.models.heads.torchvision import Torchvision
from jsk_dl_perception.models.heads.yolo import DecodedYolox, YoloV5, YoloV8, Yolox

#: In the order in which they are tried.
HEADS: list[type[Head]] = [
    TfDetectionApi,
    TfliteSsd,
    Ssd,
    Torchvision,
    Detr,
    RtDetr,
    EndToEnd,
    Yolox,
    DecodedYolox,
    YoloV5,
    YoloV8,
]


def recognise_head(export: Export, stated_name: str | None) -> Head:
    """Return the export's head. Raises InputError if it is unclear, or if the stated one does not fit the outputs."""
    heads = [head_class(export) for head_class in HEADS]
    for head in heads:
        if stated_name in (None, head.name) and head.fits() and (stated_name or head.is_certain()):
            return head
    outputs = ", ".join(f"{name} {list(shape)}" for name, shape in export.output_shapes.items())
    if stated_name:
        raise InputError(f"its outputs ({outputs}) are not those of the head {stated_name!r}")
    candidates = [head for head in heads if head.fits()] or heads
    raise InputError(
        f"its head is not recognised from its outputs ({outputs}); "
        f"if it is one of {', '.join(head.name for head in candidates)}, set `head` in a descriptor"
    )
