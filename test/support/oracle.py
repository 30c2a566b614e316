"""Reference detections by plain ONNX Runtime and OpenCV, and their comparison. It shares no code with the package.

Detections are rows of x1, y1, x2, y2, score and class id.
"""

import cv2
import numpy as np
import onnxruntime

SCORE = 4
CLASS_ID = 5


def session(path):
    """Open an ONNX file with plain ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def ssd_mobilenet(model, bgr):
    """Return the rows that a session of SSD MobileNet v1 finds."""
    height, width, _ = bgr.shape
    pixels = cv2.resize(bgr[..., ::-1], (300, 300))[None]
    boxes, class_ids, scores, _ = model.run(None, {model.get_inputs()[0].name: pixels})
    boxes = boxes[0][:, [1, 0, 3, 2]].clip(0, 1) * [width, height, width, height]
    return np.column_stack([boxes, scores[0], class_ids[0]])


def yolox_grid(side=416):
    """Return the column, row and stride of each of YOLOX's cells."""
    return np.array([(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(side // stride, side // stride)])


def yolox(model, bgr, side=416):
    """Return the rows that a session of YOLOX finds, with Megvii's pre- and post-processing."""
    height, width, _ = bgr.shape
    ratio = side / max(height, width)
    resized = cv2.resize(bgr, (int(width * ratio), int(height * ratio)))
    canvas = np.full((side, side, 3), 114, np.float32)
    canvas[: resized.shape[0], : resized.shape[1]] = resized
    predictions = model.run(None, {"images": canvas.transpose(2, 0, 1)[None]})[0][0]
    grid = yolox_grid(side)
    sizes = np.exp(predictions[:, 2:4]) * grid[:, 2:] / ratio
    top_lefts = (predictions[:, :2] + grid[:, :2]) * grid[:, 2:] / ratio - sizes / 2
    class_ids = predictions[:, 5:].argmax(1)
    scores = predictions[:, 5:].max(1) * predictions[:, 4]
    rectangles = np.hstack([top_lefts, sizes]).tolist()
    kept = cv2.dnn.NMSBoxesBatched(rectangles, scores.tolist(), class_ids.tolist(), 0.25, 0.65)
    boxes = np.hstack([top_lefts, top_lefts + sizes]).clip(0, [width, height, width, height])
    return np.column_stack([boxes, scores, class_ids])[list(kept)]


def table_of(result):
    """Return an engine's result as rows."""
    return np.column_stack([result["box"], result["score"], result["class_id"].astype("f4")])


def rows_of(detections):
    """Return `Detections` as rows."""
    return np.column_stack([detections.boxes, detections.scores, detections.class_ids])


def corners_of(centres, sizes):
    """Return the boxes of centres and sizes [N, 2]."""
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def box_scale(image):
    """Return an image's width and height, twice: the factors from a box of 0 to 1 to its pixels."""
    height, width = image.shape[:2]
    return width, height, width, height


def clipped(rows, bgr):
    """Return the rows as a frame's detections: clipped to it, and without those that have no area left."""
    rows = np.column_stack([rows[:, :4].clip(0, box_scale(bgr)), rows[:, 4:]])
    return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]


def matched(rows, others, least_iou=0.9, least_score=0.4):
    """Return, for each row that scores enough, whether one of the others has its class and nearly its box."""

    def area(top_lefts, bottom_rights):
        return (bottom_rights - top_lefts).clip(0).prod(-1)

    rows = rows[rows[:, SCORE] >= least_score][:, None]
    intersection = area(np.maximum(rows[..., :2], others[:, :2]), np.minimum(rows[..., 2:4], others[:, 2:4]))
    union = area(rows[..., :2], rows[..., 2:4]) + area(others[:, :2], others[:, 2:4]) - intersection
    iou = intersection / (union + 1e-9)
    return ((iou >= least_iou) & (rows[..., CLASS_ID] == others[:, CLASS_ID])).any(axis=1).tolist()


def assert_same(found, expected, least=0.25, pixels=1, score=0.01):
    """Assert that each row of either that scores above `least` is in the other, within `pixels` and `score`.

    Both lists must reach lower, so that a score next to `least` finds its partner.
    """
    expected_count = (expected[:, SCORE] > least).sum()
    assert expected_count >= 2, "the scene shows too little to compare"
    tolerances = (pixels, score)
    worst = np.zeros(2)
    for problem, rows, others in (("missing", expected, found), ("extra", found, expected)):
        for row in rows[rows[:, SCORE] > least]:
            errors = _errors_of_nearest(row, others, tolerances)
            assert (errors <= tolerances).all(), f"{problem}: {row.round(3)}; the nearest is off by {errors}"
            worst = np.maximum(worst, errors)
    print(f"measured: {expected_count} boxes, within {worst[0]:.4f} px and {worst[1]:.6f}")


def _errors_of_nearest(row, others, tolerances):
    """Return how far the nearest other row of the same class is off, in pixels and in score."""
    same_class = others[others[:, CLASS_ID] == row[CLASS_ID]]
    if not len(same_class):
        return np.full(2, np.inf)
    differences = np.abs(same_class.astype(np.float64) - row)
    errors = np.column_stack([differences[:, :4].max(axis=1), differences[:, SCORE]])
    return errors[(errors / tolerances).max(axis=1).argmin()]


def nearest_rows(rows, others):
    """Return, for each row, the index of the other row that is nearest in its box, score and class."""
    weights = [1, 1, 1, 1, 100, 1000]
    return (np.abs(rows[:, None] - others) * weights).max(axis=2).argmin(axis=1)
