"""How a run keeps its detections' *shapes*: their masks, keypoints and oriented boxes.

Checkpoints store a frame's record as it is, so its layout must not change: the keypoints and then the oriented boxes
as little-endian float32, and then each mask's RLE text and a line feed.
"""

from dataclasses import dataclass, replace

import numpy as np

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.masks import Rle

#: The detections of a run have their masks under this name in `extras`, as an array of `Rle`. Scoring needs no pixels.
RLES = "rles"
_FLOAT = np.dtype("<f4")


@dataclass(frozen=True)
class ShapeKinds:
    """What each detection has beside its box."""

    masks: bool = False
    #: Empty if it has no keypoints.
    keypoint_names: tuple[str, ...] = ()
    oriented: bool = False

    def __bool__(self) -> bool:
        return self.masks or bool(self.keypoint_names) or self.oriented

    def encode(self, found: Detections | None) -> bytes:
        """Return the record of a frame's detections, as a detector gives them."""
        if not found:
            return b""
        parts = []
        if self.keypoint_names:
            parts.append(np.asarray(found.keypoints, _FLOAT).tobytes())
        if self.oriented:
            parts.append(np.asarray(found.oriented_boxes, _FLOAT).tobytes())
        if self.masks:
            assert found.packed_masks is not None
            parts += [f"{found.packed_masks.rle(index)['counts']}\n".encode() for index in range(len(found))]
        return b"".join(parts)

    def decode(self, record: bytes, found: Detections, frame_size: tuple[int, int]) -> Detections:
        """Return a frame's detections with the shapes of their record."""
        offset = 0
        if self.keypoint_names:
            keypoints = np.ndarray((len(found), len(self.keypoint_names), 3), _FLOAT, record[offset:])
            found = replace(found, keypoints=keypoints)
            offset += keypoints.nbytes
        if self.oriented:
            oriented_boxes = np.ndarray((len(found), 5), _FLOAT, record[offset:])
            found = replace(found, oriented_boxes=oriented_boxes)
            offset += oriented_boxes.nbytes
        if self.masks:
            width, height = frame_size
            rles = [Rle(size=[height, width], counts=counts) for counts in record[offset:].decode().splitlines()]
            found = replace(found, extras={RLES: np.array(rles, object)})
        return found


#: Those of a detector that gives only upright boxes.
NO_SHAPES = ShapeKinds()
