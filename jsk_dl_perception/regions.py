"""Where a detector looks in a frame: `roi`, `tile_size` and `ignore_mask`, before the worker and after it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import Detections
from jsk_dl_perception.engines.base import DetectionParams, Job
from jsk_dl_perception.engines.results import Result, has_area, to_detections, to_source
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.images.tiles import Crop, tile_views
from jsk_dl_perception.settings import MAX_DETECTIONS, Rectangle
from jsk_dl_perception.tiling.merging import merge_views
from jsk_dl_perception.worker.messages import ModelInfo

# Where some boxes will be merged or ignored, the worker is asked for this many more than `max_detections`.
_SPARE_DETECTIONS = 100
# If ignored ones have used those up, the frame runs again for this many times as many.
_RETRY_FACTOR = 8


class FrameRegions:
    """One frame's job for the worker, and the way from its result to detections in the frame's pixels.

    Raises InputError if the parameters do not suit a frame of this size.
    """

    def __init__(self, frame: Frame, params: DetectionParams, info: ModelInfo) -> None:
        self._params = params
        self._info = info
        self._frame_size = frame.size
        if params.ignore_mask:
            params.ignore_mask.check_fits(frame.size)
        self._origin = params.roi[:2] if params.roi else None
        self._seen = Crop.of(frame, _clip_roi(params.roi, frame.size)) if params.roi else frame
        self._views = tile_views(self._seen.size, params.tile_size)
        self._most_per_view = min(info.box_limit or MAX_DETECTIONS, MAX_DETECTIONS)
        spare = _SPARE_DETECTIONS if params.ignore_mask or len(self._views) > 1 else 0
        #: What the worker is to run.
        self.job = self._job_for(params.max_detections + spare)

    def detections(self, result: Result) -> Detections:
        """Return the objects that the result of `job` holds, best first."""
        params = self._params
        if len(self._views) == 1:
            found = to_detections(result, fit_to_canvas(self._seen.size, self._info.canvas), params.label_names)
        else:
            found = self._merge_tiles(result)
        if found.thresholds != self._info.thresholds:
            found = replace(found, thresholds=self._info.thresholds)
        if self._origin:
            found = _moved(found, np.array([self._origin]), self._frame_size)
        if params.ignore_mask and len(found):
            found = found[~params.ignore_mask.covers(found, self._frame_size)]
        return found[: params.max_detections] if len(found) > params.max_detections else found

    def widen(self, result: Result, found: Detections) -> bool:
        """If ignored boxes have crowded others out of the result, make `job` ask for more, and return True."""
        if not self._params.ignore_mask or len(found) == self._params.max_detections:
            return False
        asked = self.job[1].max_detections
        if asked == self._most_per_view or asked not in (result.counts or [len(result)]):
            return False
        self.job = self._job_for(asked * _RETRY_FACTOR)
        return True

    def _job_for(self, boxes_per_view: int) -> Job:
        params = self._params
        count = min(boxes_per_view, self._most_per_view)
        return self._seen, params if count == params.max_detections else replace(params, max_detections=count)

    def _merge_tiles(self, result: Result) -> Detections:
        """Return one detection for each object that the whole frame or a tile shows."""
        label_names = self._params.label_names
        views = np.array(self._views)
        view_ids = np.repeat(np.arange(len(views)), result.counts)
        size = self._seen.size
        # The first tile is in the corner, and the others have its size.
        tile_size = self._views[1][2:]
        of_whole, of_tiles = result.split(result.counts[0])
        whole = to_source(of_whole, fit_to_canvas(size, self._info.canvas), label_names)
        tiles = to_source(of_tiles, fit_to_canvas(tile_size, self._info.canvas), label_names)
        found = Detections.concatenate([whole, _moved(tiles, views[view_ids[len(whole) :], :2], size)])
        visible = np.array(has_area(found), bool)
        return merge_views(found[visible], view_ids[visible], views, self._params.nms_thresh, self._params.agnostic_nms)


def _clip_roi(roi: Rectangle, frame_size: tuple[int, int]) -> Rectangle:
    left, top, right, bottom = roi
    width, height = frame_size
    if left >= width or top >= height:
        raise InputError(f"roi {list(roi)} lies outside the {width}x{height} frame; it is x1, y1, x2, y2 in pixels")
    return left, top, min(right, width), min(bottom, height)


def _moved(found: Detections, offsets: NDArray[np.intp], frame_size: tuple[int, int]) -> Detections:
    """Return detections in the pixels of a larger frame, in which their own start at `offsets` [N or 1, 2]."""
    corner_offsets = np.hstack([offsets, offsets])
    keypoints = found.keypoints
    if keypoints is not None:
        keypoints = keypoints.copy()
        keypoints[..., :2] += offsets[:, None]
    oriented_boxes = found.oriented_boxes
    if oriented_boxes is not None:
        oriented_boxes = oriented_boxes.copy()
        oriented_boxes[:, :2] += offsets
    masks = found.packed_masks
    if masks is not None:
        masks = replace(masks, frame_size=frame_size, windows=masks.windows + corner_offsets.astype(np.int32))
    boxes = found.boxes + corner_offsets.astype(np.float32)
    return replace(found, boxes=boxes, keypoints=keypoints, oriented_boxes=oriented_boxes, packed_masks=masks)
