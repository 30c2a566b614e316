"""The heads of ONNX exports: how each is recognised, and the nodes that turn it into boxes and scores."""

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.heads import detr, ssd, torchvision, yolo
from jsk_dl_perception.models.heads import end_to_end as finished
from jsk_dl_perception.models.heads.export import Export

# In the order in which they are tried.
HEADS = ssd.HEADS | torchvision.HEADS | detr.HEADS | finished.HEADS | yolo.HEADS


def recognise(export: Export, stated: str | None) -> str:
    """The name of the export's head. A stated one is checked against the outputs."""
    for name, head in HEADS.items():
        if stated in (None, name) and head.fits(export) and (stated or head.certain(export)):
            return name
    outputs = ", ".join(f"{name} {list(shape)}" for name, shape in export.outputs.items())
    if stated:
        raise InputError(f"its outputs ({outputs}) are not those of the head {stated!r}")
    fitting = [name for name, head in HEADS.items() if head.fits(export)]
    raise InputError(
        f"its head is not recognised from its outputs ({outputs}); "
        f"if it is one of {', '.join(fitting or HEADS)}, set `head` in a descriptor"
    )
