"""Plain ONNX Runtime and OpenCV on two real models, sharing no code with the package. Rows are [box, score, id]."""

import cv2
import numpy as np
import onnxruntime


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def ssd_mobilenet(model, bgr):
    height, width, _ = bgr.shape
    boxes, ids, scores, _ = model.run(None, {model.get_inputs()[0].name: cv2.resize(bgr[..., ::-1], (300, 300))[None]})
    return np.column_stack([boxes[0][:, [1, 0, 3, 2]].clip(0, 1) * [width, height, width, height], scores[0], ids[0]])


def yolox(model, bgr):
    height, width, _ = bgr.shape
    ratio = 416 / max(height, width)
    small = cv2.resize(bgr, (int(width * ratio), int(height * ratio)))
    square = cv2.copyMakeBorder(
        small, 0, 416 - small.shape[0], 0, 416 - small.shape[1], cv2.BORDER_CONSTANT, value=(114,) * 3
    )
    rows = model.run(None, {"images": square.transpose(2, 0, 1)[None].astype("f4")})[0][0]
    grid = np.array([(x, y, step) for step in (8, 16, 32) for y in range(416 // step) for x in range(416 // step)])
    sizes = np.exp(rows[:, 2:4]) * grid[:, 2:] / ratio
    origins = (rows[:, :2] + grid[:, :2]) * grid[:, 2:] / ratio - sizes / 2
    ids = rows[:, 5:].argmax(1)
    scores = rows[:, 5:].max(1) * rows[:, 4]
    kept = list(
        cv2.dnn.NMSBoxesBatched(np.hstack([origins, sizes]).tolist(), scores.tolist(), ids.tolist(), 0.25, 0.65)
    )
    return np.column_stack([np.hstack([origins, origins + sizes]).clip(0, [width, height] * 2), scores, ids])[kept]


def table_of(result):
    """An engine's result as rows."""
    return np.column_stack([result["box"], result["score"], result["class_id"].astype("f4")])


def rows_of(found):
    return np.column_stack([found.boxes, found.scores, found.class_ids])


def matched(rows, others, least_iou=0.9, least_score=0.4):
    """For each row that scores enough, whether one of the others has its class and nearly its box."""

    def area(boxes):
        return (boxes[..., 2:4] - boxes[..., :2]).clip(0).prod(-1)

    rows = rows[rows[:, 4] >= least_score][:, None]
    shared = area(
        np.concatenate([np.maximum(rows[..., :2], others[:, :2]), np.minimum(rows[..., 2:4], others[:, 2:4])], -1)
    )
    iou = shared / (area(rows) + area(others) - shared + 1e-9)
    return ((iou >= least_iou) & (rows[..., 5] == others[:, 5])).any(axis=1).tolist()


def assert_same(found, expected, least=0.25, pixels=1, score=0.01):
    """Each row of either that scores above `least` is in the other, with its class, its box and its score.

    Both lists must reach lower, so that a score next to `least` finds its partner.
    """
    assert (expected[:, 4] > least).sum() >= 2, "the scene shows too little to compare"
    worst = np.zeros(2)
    for name, rows, others in (("missing", expected, found), ("extra", found, expected)):
        for row in rows[rows[:, 4] > least]:
            apart = np.abs(np.vstack([others[others[:, 5] == row[5]], np.full(6, np.inf)]) - row)
            gaps = np.column_stack([apart[:, :4].max(axis=1), apart[:, 4]])
            nearest = gaps[(gaps / (pixels, score)).max(axis=1).argmin()]
            assert (nearest <= (pixels, score)).all(), f"{name}: {row.round(3)}; the nearest is off by {nearest}"
            worst = np.maximum(worst, nearest)
    print(f"measured: {(expected[:, 4] > least).sum()} boxes, within {worst[0]:.4f} px and {worst[1]:.6f}")


def clipped(rows, bgr):
    """The rows as a frame's detections: inside it, and with an area."""
    rows = np.column_stack([rows[:, :4].clip(0, bgr.shape[1::-1] * 2), rows[:, 4:]])
    return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]
