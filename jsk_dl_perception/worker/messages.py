"""What a client asks of the worker, and what it learns of a loaded model.

Each `decode` checks what it reads, and raises one of `protocol.DECODING_ERRORS` for nonsense.
"""

import json
import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsk_dl_perception.engines.backends import Backend, backend_named
from jsk_dl_perception.engines.base import BackendInfo, DetectionParams
from jsk_dl_perception.images.encodings import LAYOUTS, check_size
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.descriptor import Descriptor, parse_descriptor
from jsk_dl_perception.models.prompts import PromptLimits
from jsk_dl_perception.settings import NODE, USUAL_THRESHOLDS, ModelThresholds
from jsk_dl_perception.worker.file_stamp import FileStamp


@dataclass(frozen=True)
class LoadRequest:
    """A model, and how to run it. Clients with equal requests share one loaded model."""

    descriptor: Descriptor
    backend: Backend
    cpu_threads: int
    #: Tells one version of the model's files from another.
    file_stamp: str
    match_aspect: bool = False
    #: The one canvas for which a model whose size follows the frame's is wanted. Only the worker itself asks for that.
    crop: tuple[int, int] | None = None

    @classmethod
    def for_current_files(
        cls, descriptor: Descriptor, backend: Backend, cpu_threads: int = 1, match_aspect: bool = False
    ) -> "LoadRequest":
        """Return a request for the model's files as they are now. Raises InputError if they cannot be read."""
        return cls(
            # The names of classes and keypoints are each client's own.
            replace(descriptor, label_names=None, keypoint_names=None),
            backend,
            cpu_threads=cpu_threads,
            file_stamp=FileStamp.of_network(descriptor).text,
            match_aspect=match_aspect,
        )

    def at_size(self, canvas: Canvas, size: tuple[int, int]) -> "LoadRequest":
        """Return the request for the same model with its canvas, which follows the frame, fixed at one size."""
        if canvas.step or canvas.scaling:
            return replace(self, crop=size)
        fixed_input = replace(self.descriptor.input, size=size, resize="stretch")
        return replace(self, descriptor=replace(self.descriptor, input=fixed_input), match_aspect=False)


class LoadMessage(NamedTuple):
    """The first packet of a connection. The client's `ModelCopy` comes with it, and the worker's with the reply."""

    request: LoadRequest
    #: The connections of one client share an id, under which they are scheduled.
    client_id: str
    code_checksum: str

    def encode(self) -> bytes:
        """Return the packet."""
        fields = {
            "descriptor": asdict(self.request.descriptor),
            "backend": self.request.backend.name,
            "cpu_threads": self.request.cpu_threads,
            "file_stamp": self.request.file_stamp,
            "match_aspect": self.request.match_aspect,
            "client_id": self.client_id,
            "code_checksum": self.code_checksum,
        }
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, packet: bytes) -> "LoadMessage":
        """Undo `encode`."""
        fields = json.loads(packet)
        if not isinstance(fields["file_stamp"], str):
            raise TypeError("the file stamp is not text")
        request = LoadRequest(
            parse_descriptor(fields["descriptor"], Path("/")),
            backend_named(fields["backend"]),
            cpu_threads=NODE["cpu_threads"].parse(fields["cpu_threads"]) or 1,
            file_stamp=fields["file_stamp"],
            match_aspect=bool(fields["match_aspect"]),
        )
        return cls(request, str(fields["client_id"]), str(fields["code_checksum"]))


class MemoryAction(IntEnum):
    """What a packet says of a `FrameMemory`. No JSON text starts with one of these bytes."""

    #: Its file comes with the packet. There is no reply.
    MAP = 1
    #: The client has dropped it. There is no reply, and this one may come at any time.
    UNMAP = 2
    #: It holds the frame of the `FrameRequest` that follows in the packet.
    READ = 3


_MEMORY_ACTIONS = {bytes([action]): action for action in MemoryAction}
_MEMORY_HEADER = struct.Struct("=BQQ")


class MemoryHeader(NamedTuple):
    """The start of a packet about a `FrameMemory`. It is apart from the JSON, which is then alike for all frames."""

    action: MemoryAction
    key: int
    offset: int = 0

    def encode(self) -> bytes:
        """Return its bytes."""
        return _MEMORY_HEADER.pack(*self)

    @classmethod
    def split(cls, packet: bytes) -> tuple["MemoryHeader | None", bytes]:
        """Return a packet's header, or None if it has none, and the rest of it."""
        action = _MEMORY_ACTIONS.get(packet[:1])
        if action is None or len(packet) < _MEMORY_HEADER.size:
            return None, packet
        _, key, offset = _MEMORY_HEADER.unpack_from(packet)
        return cls(action, key, offset), packet[_MEMORY_HEADER.size :]


_NOT_SENT = ("prompt_embeddings", "label_names", "roi", "ignore_mask")


class FrameRequest(NamedTuple):
    """Asks for the detections in the frame that is in the shared buffer, or where a `MemoryHeader` says."""

    #: Width and height.
    size: tuple[int, int]
    layout: str
    params: DetectionParams
    #: The pixels that each row has before the frame's and after them.
    margins: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the frame's pixels, with the margins."""
        width, height = self.size
        return height, width + sum(self.margins), LAYOUTS[self.layout].channels

    def encode(self) -> bytes:
        """Return the packet."""
        params = {name: value for name, value in vars(self.params).items() if name not in _NOT_SENT}
        fields = {"size": self.size, "layout": self.layout, "params": params, "margins": self.margins}
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, packet: bytes) -> "FrameRequest":
        """Undo `encode`."""
        fields = json.loads(packet)
        width, height = map(operator.index, fields["size"])
        check_size(width, height)
        left, right = map(operator.index, fields["margins"])
        if min(left, right) < 0:
            raise ValueError("a margin is negative")
        check_size(left + width + right, height)
        given = fields["params"]
        params = DetectionParams(
            score_thresh=float(given["score_thresh"]),
            nms_thresh=float(given["nms_thresh"]),
            max_detections=NODE["max_detections"].parse(given["max_detections"]),
            multi_label=bool(given["multi_label"]),
            classes=None if given["classes"] is None else np.array(given["classes"], np.int32).ravel().tolist(),
            priority=NODE["priority"].parse(given["priority"]),
            agnostic_nms=bool(given["agnostic_nms"]),
            tile_size=NODE["tile_size"].parse(given["tile_size"]),
            prompts=tuple(tuple(map(operator.index, prompt)) for prompt in given["prompts"]),
            prompts_only=bool(given["prompts_only"]),
        )
        if not (0 <= params.score_thresh <= 1 and 0 <= params.nms_thresh <= 1):
            raise ValueError("a threshold is out of range")
        return cls((width, height), fields["layout"], params, (left, right))


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model, as its clients see it. The fields are those of `Model` and its provenance."""

    backend: BackendInfo
    canvas: Canvas
    class_count: int
    nms_thresh: float
    names: list[str] | None
    box_limit: int | None
    head: str
    caution: str
    extras: Mapping[str, Sequence[int]]
    keypoint_names: list[str] | None = None
    has_masks: bool = False
    thresholds: ModelThresholds = USUAL_THRESHOLDS
    #: Of an open-vocabulary model.
    prompt_limits: PromptLimits | None = None

    def encode(self) -> bytes:
        """Return it as JSON."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "ModelInfo":
        """Undo `encode`."""
        fields = json.loads(data)
        fields["backend"] = BackendInfo(**fields["backend"])
        fields["canvas"]["size"] = tuple(fields["canvas"]["size"])
        fields["canvas"] = Canvas(**fields["canvas"])
        fields["thresholds"] = ModelThresholds(**fields["thresholds"])
        fields["prompt_limits"] = fields["prompt_limits"] and PromptLimits(**fields["prompt_limits"])
        return cls(**fields)
