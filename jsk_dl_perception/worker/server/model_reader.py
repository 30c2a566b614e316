"""Read the model of a request: from the copy of its files if there is one, or else from the files, which are copied."""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from google.protobuf.message import Error as ProtobufError

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.models.importers.onnx_file import read_onnx
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.worker.file_stamp import FileStamp
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.model_copy import ModelCopy
from jsk_dl_perception.worker.protocol import ModelChangedError


class ModelReader:
    """Knows one copy of each version of a model's files, for as long as something else holds that copy."""

    def __init__(self) -> None:
        self._copies: WeakValueDictionary[tuple[str, str | None, str], ModelCopy] = WeakValueDictionary()

    def offer(self, request: LoadRequest, copy: ModelCopy) -> ModelCopy:
        """Take note of a copy of the request's files, unless one is known. Return the one that `read` will use."""
        return self._copies.setdefault(_version(request), copy)

    def copy_for(self, request: LoadRequest) -> ModelCopy | None:
        """Return the copy of the request's files, if one is known."""
        return self._copies.get(_version(request))

    def read(self, request: LoadRequest) -> tuple[Model, ModelCopy | None]:
        """Return the model, and the copy of its files, or None if there is no room for one.

        Raises InputError for a bad model, and ModelChangedError if the files are not the ones that were asked for.
        """
        descriptor = request.descriptor
        if copy := self.copy_for(request):
            return import_model(descriptor, copies=copy.paths), copy

        stamp = _stamp_if_unchanged(request)
        stamp.wait_until_settled()
        try:
            stamp.check_current()
            # From the files themselves, so that an error names them, and nothing is copied that is no model.
            model = import_model(descriptor)
            copy = _copy_files(descriptor, has_external_data=len(stamp.paths) > len(descriptor.files))
        finally:
            # A change also explains any error.
            stamp.check_current()
        return model, copy and self.offer(request, copy)


def _version(request: LoadRequest) -> tuple[str, str | None, str]:
    return request.descriptor.weights, request.descriptor.config, request.file_stamp


def _stamp_if_unchanged(request: LoadRequest) -> FileStamp:
    """Return the stamp of the request's files. Raises ModelChangedError unless it is the request's."""
    message = f"{request.descriptor.weights} has changed since the detector opened it"
    try:
        stamp = FileStamp.of_network(request.descriptor)
    except InputError as error:
        if all(path.exists() for path in request.descriptor.files):
            raise
        raise ModelChangedError(f"{message}: {error}") from None
    if stamp.text != request.file_stamp:
        raise ModelChangedError(f"{message}; start the detector again")
    return stamp


def _copy_files(descriptor: Descriptor, has_external_data: bool) -> ModelCopy | None:
    """Return a copy of the files, or None if a limit forbids it, since the model can run without one."""
    try:
        with ExitStack() as stack:
            sources: list[BinaryIO] = [stack.enter_context(path.open("rb")) for path in descriptor.files]
            if has_external_data:
                # A memory file has no folder in which the other files could lie, so their tensors move into it.
                sources[0] = io.BytesIO(read_onnx(Path(descriptor.weights)).SerializeToString())
            return ModelCopy.of(sources)
    except (MemoryError, OSError, ProtobufError, ValueError):
        return None
