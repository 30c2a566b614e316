"""Read the weights in a .caffemodel."""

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

# The number and the type of the few fields that hold weights; all are repeated here. Packed floats are read as their
# bytes, which NumPy then views without a copy. `layers` is the form of 2014.
_SCHEMA = {
    "Net": {"layer": (100, "Layer"), "layers": (2, "OldLayer")},
    "Layer": {"name": (1, "bytes"), "blobs": (7, "Blob")},
    "OldLayer": {"name": (4, "bytes"), "blobs": (6, "Blob")},
    "Blob": {"data": (5, "bytes"), "double_data": (8, "bytes"), "shape": (7, "Shape")},
    "Shape": {"dim": (1, "int64")},
}
# Training adds layers of its own, and a Split for each blob that is read twice.
_MAX_STORED_LAYERS = 4 * MAX_LAYERS


class BlobMismatchError(Exception):
    """A layer's blobs are not those that were asked for. The message says what the file holds."""


class Caffemodel:
    """Each layer's blobs, by the layer's name. Raises InputError for a damaged file."""

    def __init__(self, path: Path) -> None:
        try:
            net = _net_message_class().FromString(path.read_bytes())
        except DecodeError:
            raise InputError("it is cut off or no caffemodel; download it again") from None
        if len(net.layer) + len(net.layers) > _MAX_STORED_LAYERS:
            raise InputError(f"it has more than the limit of {_MAX_STORED_LAYERS} layers")
        # Names are compared as bytes, as in Caffe, so that of a layer which the prototxt lacks may be in any encoding.
        self._blobs = {b"".join(layer.name): layer.blobs for layer in (*net.layers, *net.layer)}

    def read_blobs(self, layer: str, *shapes: tuple[int, ...]) -> list[NDArray[np.float32]]:
        """Return a layer's blobs. Raises BlobMismatchError unless they have these shapes."""
        blobs = self._blobs.get(layer.encode(), ())
        if len(blobs) != len(shapes):
            raise BlobMismatchError(f"{len(blobs)} blobs for it, not {len(shapes)}")
        return [_blob_values(blob, shape) for blob, shape in zip(blobs, shapes, strict=True)]


def _blob_values(blob: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    data = b"".join(blob.data or blob.double_data)
    dtype = np.dtype("<f4" if blob.data else "<f8")
    stored_shape = [length for part in blob.shape for length in part.dim] or list(shape)
    if [length for length in stored_shape if length != 1] != [length for length in shape if length != 1]:
        raise BlobMismatchError(f"a blob of shape {stored_shape[:8]} for it, not {list(shape)}")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise BlobMismatchError(f"a blob of {len(data) // dtype.itemsize} values for it, not {math.prod(shape)}")
    return np.frombuffer(data, dtype).astype(np.float32, copy=False).reshape(shape)


@cache
def _net_message_class() -> Any:
    """Return the protobuf class of the schema's `Net`."""
    field_proto = descriptor_pb2.FieldDescriptorProto
    scalar_types = {"bytes": field_proto.TYPE_BYTES, "int64": field_proto.TYPE_INT64}
    file = descriptor_pb2.FileDescriptorProto(name="caffemodel")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, type_name) in fields.items():
            message.field.add(
                name=field_name,
                number=number,
                label=field_proto.LABEL_REPEATED,
                type=scalar_types.get(type_name, field_proto.TYPE_MESSAGE),
                type_name=None if type_name in scalar_types else f".{type_name}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
