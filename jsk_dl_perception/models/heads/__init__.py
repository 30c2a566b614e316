"""The heads of ONNX exports: how each is recognised, and the nodes that turn its outputs into boxes and scores.

To add a head, subclass `Head` (base.py; `YoloV8` in yolo.py is an example), list the class in `HEADS` below, and list
its name in `HEAD_NAMES` (models/descriptor.py). trial.py has the checks from which its `check` is made.

To give a head another per-box output, return it from `decode` in `Decoded.extras`. Nothing else has to change for it to
reach `Detections.extras` on either engine, also with `match_aspect`, through an export and after quantising.
"""

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.heads.base import Head
from jsk_dl_perception.models.heads.detr import Detr, RtDetr
from jsk_dl_perception.models.heads.end_to_end import EndToEnd
from jsk_dl_perception.models.heads.export import Export
from jsk_dl_perception.models.heads.oriented import EndToEndOriented, YoloV8Oriented
from jsk_dl_perception.models.heads.pose import EndToEndPose, YoloV8Pose
from jsk_dl_perception.models.heads.segmentation import EndToEndSegmentation, YoloV5Segmentation, YoloV8Segmentation
from jsk_dl_perception.models.heads.seven_columns import SevenColumns
from jsk_dl_perception.models.heads.ssd import Ssd, TfDetectionApi, TfliteSsd
from jsk_dl_perception.models.heads.torchvision import Torchvision
from jsk_dl_perception.models.heads.trial import MisreadError
from jsk_dl_perception.models.heads.yolo import DecodedYolox, YoloV5, YoloV8, Yolox

#: In the order in which they are tried.
HEADS: list[type[Head]] = [
    # It needs no trial run, which takes an R-CNN seconds.
    Torchvision,
    SevenColumns,
    TfDetectionApi,
    TfliteSsd,
    Ssd,
    Detr,
    RtDetr,
    EndToEnd,
    Yolox,
    DecodedYolox,
    YoloV5,
    YoloV8,
    EndToEndSegmentation,
    EndToEndOriented,
    EndToEndPose,
    YoloV5Segmentation,
    YoloV8Segmentation,
    YoloV8Oriented,
    YoloV8Pose,
]
_EXPORT_AGAIN = "export it with the outputs of a head in docs/models.md, and without NMS"


def recognise_head(export: Export, stated_name: str | None) -> Head:
    """Return the export's head. Raises InputError if it is unclear, or if the stated one would misread the outputs."""
    heads = [head_class(export) for head_class in HEADS]
    if stated_name:
        return _stated_head(heads, stated_name)
    if certain := _certain_head(heads):
        return certain
    refusal = f"its head is not recognised from its outputs ({_describe_outputs(export)})"
    if suggestion := _suggest(heads):
        raise InputError(f"{refusal}; {suggestion}")
    refusal += ", and it would not help to set `head`"
    for head in heads:
        if head.fits() and head.has_usual_shape() and head.objection:
            raise InputError(f"{refusal}: they are shaped like those of {head.name!r}, but {head.objection}")
    raise InputError(f"{refusal}; {_EXPORT_AGAIN}")


def _stated_head(heads: list[Head], name: str) -> Head:
    """Return the head that a descriptor names, once a trial run has shown that it reads the outputs rightly."""
    objections = []
    for head in heads:
        if head.name == name and head.fits():
            objection = head.objection or _objection_to_pixels(head, heads)
            if not objection:
                return head
            objections.append(objection)
    refusal = f"its outputs ({_describe_outputs(heads[0].export)}) are not those of the head {name!r}"
    certain = _certain_head(heads)
    if certain and not certain.objection:
        advice = f"it is recognised as {certain.name!r}, so take `head` out of the descriptor"
    else:
        advice = _suggest(heads) or ""
    if not objections:
        raise InputError(f"{refusal}; {advice or _EXPORT_AGAIN}")
    raise InputError(f"{refusal}: {objections[0].reason}; {advice}" if advice else f"{refusal}: {objections[0]}")


def _certain_head(heads: list[Head]) -> Head | None:
    # A head of another task would drop keypoints or masks, which only a descriptor may ask for.
    of_the_task = (head for head in heads if head.export.task in (None, head.task))
    return next((head for head in of_the_task if head.fits() and head.is_certain()), None)


def _objection_to_pixels(head: Head, heads: list[Head]) -> MisreadError | None:
    """Return why a head would feed the network pixels of the wrong range, or None. YOLOv5 and YOLOX differ only so."""
    certain = None if head.export.is_scale_stated else _certain_head(heads)
    if certain and certain.assumed_input().std != head.assumed_input().std and not certain.objection:
        return MisreadError("it is built like a model with another `input.std`, which is not stated", "set that key")
    return None


def _suggest(heads: list[Head]) -> str | None:
    """Return the advice to name one of the heads that make sense of the outputs, or None if none does."""
    names = [head.name for head in heads if head.fits() and head.is_likely()]
    if not names:
        return None
    return (
        f"if it is one of {', '.join(names)}, set `head` in a descriptor, "
        "and `input` where its pixels are not those that docs/models.md lists for that head"
    )


def _describe_outputs(export: Export) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in export.output_shapes.items())
