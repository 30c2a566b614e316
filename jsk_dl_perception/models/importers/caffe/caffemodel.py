"""The weights in a .caffemodel."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.limits import MAX_LAYERS

# The numbers of the few fields that hold weights; all are repeated here. Packed floats are read as their bytes, which
# NumPy then views without a copy. `layers` is the form of 2014.
_SCHEMA = {
    "Net": {"layer": (100, "Layer"), "layers": (2, "OldLayer")},
    "Layer": {"name": (1, "bytes"), "blobs": (7, "Blob")},
    "OldLayer": {"name": (4, "bytes"), "blobs": (6, "Blob")},
    "Blob": {"data": (5, "bytes"), "double_data": (8, "bytes"), "shape": (7, "Shape")},
    "Shape": {"dim": (1, "int64")},
}


@cache
def _net_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    plain = {"bytes": field.TYPE_BYTES, "int64": field.TYPE_INT64}
    file = descriptor_pb2.FileDescriptorProto(name="caffemodel")
    pool = descriptor_pool.DescriptorPool()
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            message.field.add(
                name=key,
                number=number,
                label=field.LABEL_REPEATED,
                type=plain.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in plain else f".{kind}",
            )
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


class Caffemodel:
    """Each layer's blobs, by the layer's name."""

    def __init__(self, path: Path) -> None:
        try:
            net = _net_class().FromString(path.read_bytes())
        except DecodeError:
            raise InputError("it is cut off or no caffemodel; download it again") from None
        # Training adds layers of its own, and a Split for each blob that is read twice.
        if len(net.layer) + len(net.layers) > 4 * MAX_LAYERS:
            raise InputError(f"it has more than the limit of {4 * MAX_LAYERS} layers")
        self._blobs = {
            b"".join(layer.name).decode(errors="replace"): layer.blobs for layer in (*net.layers, *net.layer)
        }

    def take(self, layer: str, *shapes: tuple[int, ...]) -> list[NDArray[np.float32]]:
        """The layer's blobs, which must have these shapes. Raises LookupError, saying what the file holds."""
        blobs = self._blobs.get(layer, ())
        if len(blobs) != len(shapes):
            raise LookupError(f"{len(blobs)} blobs for it, not {len(shapes)}")
        return [_values(blob, shape) for blob, shape in zip(blobs, shapes, strict=True)]


def _values(blob: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    data = b"".join(blob.data or blob.double_data)
    dtype = np.dtype("<f4" if blob.data else "<f8")
    stated = [side for part in blob.shape for side in part.dim] or list(shape)
    if [side for side in stated if side != 1] != [side for side in shape if side != 1]:
        raise LookupError(f"a blob of shape {stated[:8]} for it, not {list(shape)}")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise LookupError(f"a blob of {len(data) // dtype.itemsize} values for it, not {math.prod(shape)}")
    return np.frombuffer(data, dtype).astype(np.float32, copy=False).reshape(shape)
