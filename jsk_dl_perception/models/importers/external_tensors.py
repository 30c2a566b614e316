"""The tensors that an ONNX file keeps in other files.

onnx's own loader refuses a file that is a link, as `colcon build --symlink-install` and Hugging Face's cache make them,
and a folder whose name is not UTF-8.
"""

from pathlib import Path

import onnx
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.ir import subgraphs, walk_nodes
from jsk_dl_perception.models.limits import MAX_WEIGHT_BYTES


def external_tensors(proto: onnx.ModelProto) -> list[TensorProto]:
    """Return the tensors whose values lie in other files."""
    tensors = list(proto.graph.initializer)
    for node in walk_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)]):
        tensors += [tensor for body in subgraphs(node) for tensor in body.initializer]
        tensors += [tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors)]
    return [tensor for tensor in tensors if uses_external_data(tensor)]


def load_external_tensors(proto: onnx.ModelProto, folder: Path) -> None:
    """Move those values into the model, from files in or below its folder. Raises OSError or ValueError."""
    total_bytes = 0
    for tensor in external_tensors(proto):
        stored = ExternalDataInfo(tensor)
        location = Path(stored.location)
        if location.is_absolute() or ".." in location.parts:
            raise InputError(f"{location} is outside the model's folder")
        path = folder / location
        if not path.is_file():
            raise InputError(f"{path} is no file")
        offset = stored.offset or 0
        available = path.stat().st_size - offset
        length = available if stored.length is None else stored.length
        if not 0 <= length <= available:
            raise InputError(f"{path} is cut off")
        total_bytes += length
        if total_bytes > MAX_WEIGHT_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_WEIGHT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
