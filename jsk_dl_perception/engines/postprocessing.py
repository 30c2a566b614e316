"""Postprocessing on the CPU: from the outputs of a model's graph to a `Result`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.engines.base import DetectionParams, NotFiniteError
from jsk_dl_perception.engines.masks import paste_masks, prototype_masks
from jsk_dl_perception.engines.nms import Floats, boxes_of, nms
from jsk_dl_perception.engines.results import MASK_WINDOW, Result, result_dtype
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.images.preprocess import ResizeTransform, fit_to_canvas
from jsk_dl_perception.masks import PackedMasks
from jsk_dl_perception.models.extras import MASK_WEIGHTS, ORIENTED_BOX
from jsk_dl_perception.models.model import KEPT_BOXES, KEPT_CLASS_IDS, Model


class Postprocessor:
    """Runs NMS, gathers the kept rows of each output, and makes their masks. `precision` is for an error's advice."""

    def __init__(self, model: Model, threads: int = 1, precision: str = "fp32") -> None:
        # Not the model itself, whose graph holds a second copy of the weights.
        self._canvas = model.canvas
        self._nms_rules = model.nms_rules
        self._extra_names = list(model.extras)
        self._dtype = result_dtype(model.extras, model.has_masks)
        self._precision = precision
        self._mask_head = _MaskHeadRunner(model, threads, precision) if model.mask_head else None

    def run(self, outputs: Sequence[Floats], frame_size: tuple[int, int], params: DetectionParams) -> Result:
        """Return a frame's result. Raises NotFiniteError if a value that it depends on is NaN or infinite."""
        boxes, scores, *others = outputs
        extras = dict(zip(self._extra_names, others, strict=False))
        feature_maps = others[len(extras) :]
        rows, class_ids = nms(boxes, scores, params, self._nms_rules, self._precision, extras.get(ORIENTED_BOX))
        if self._mask_head:
            rows = rows[: self._mask_head.box_limit]
            class_ids = class_ids[: len(rows)]
        kept = {name: values[rows] for name, values in extras.items()}
        if not all(np.isfinite(values).all() for values in kept.values()):
            raise NotFiniteError(self._precision)

        result = np.empty(len(rows), self._dtype)
        result["box"] = boxes_of(boxes, rows, class_ids, scores.shape[1], self._nms_rules)
        result["score"] = scores[rows, class_ids]
        result["class_id"] = class_ids
        for name in kept.keys() - {MASK_WEIGHTS}:
            result[name] = kept[name]

        transform = fit_to_canvas(frame_size, self._canvas)
        if self._mask_head:
            masks = self._mask_head.run(result["box"], class_ids, feature_maps, transform)
        elif MASK_WEIGHTS in kept:
            (prototypes,) = feature_maps
            masks = prototype_masks(result["box"], kept[MASK_WEIGHTS], prototypes[0], transform, self._precision)
        else:
            return Result(result)
        result[MASK_WINDOW] = masks.windows
        return Result(result, masks.bits)


class _MaskHeadRunner:
    """A Mask R-CNN's second graph, in a session of its own."""

    def __init__(self, model: Model, threads: int, precision: str) -> None:
        assert model.mask_head
        self.box_limit = model.box_limit
        self._session = open_session(model.mask_head.graph, threads)
        self._feature_names = model.mask_head.features
        self._covers_far_corner = model.mask_head.covers_far_corner
        self._precision = precision

    def run(
        self, boxes: Floats, class_ids: NDArray[np.intp], feature_maps: Sequence[Floats], transform: ResizeTransform
    ) -> PackedMasks:
        """Return the masks of the kept boxes."""
        if not len(boxes):
            return PackedMasks.from_crops(transform.source, [])
        inputs = dict(zip(self._feature_names, feature_maps, strict=True))
        inputs[KEPT_BOXES] = np.ascontiguousarray(boxes)
        inputs[KEPT_CLASS_IDS] = class_ids.astype(np.float32)
        (box_masks,) = self._session.run(inputs)
        return paste_masks(boxes, box_masks, self._covers_far_corner, transform, self._precision)
