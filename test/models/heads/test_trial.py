"""The trial run that checks a head which a descriptor names: it refuses nonsense, and only nonsense."""

import re

import numpy as np
import onnx
import pytest

from jsk_dl_perception import InputError
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.heads import HEADS
from support.exports import constant_model, detect_on_cpu, finish, load, queries, saved, with_output_changed, yolo
from support.machine import shared
from support.oracle import assert_same
from support.real_models import MODELS
from support.scoring import command
from support.seeding import photo

ONNX_HEADS = sorted({head.name for head in HEADS})
#: These turn rows of one form into the other.
TO_CORNERS = np.vstack([np.tile(np.eye(2), 2), np.kron([-0.5, 0.5], np.eye(2))])
TO_CENTRES = np.linalg.inv(TO_CORNERS)
Y_FIRST = np.eye(4)[[1, 0, 3, 2]]


def times(matrix):
    """Return the change that multiplies the first columns of each row by a matrix, and keeps the others."""

    def change(builder, rows):
        changed = builder.op("MatMul", builder.slice(rows, 0, len(matrix), axis=2), matrix)
        return builder.op("Concat", changed, builder.slice(rows, len(matrix), 9999, axis=2), axis=2)

    return change


def logits_from(column):
    """Return the change that undoes the sigmoid of the columns from this one on."""

    def change(builder, rows):
        scores = builder.slice(rows, column, 9999, axis=2)
        logits = builder.op("Log", builder.op("Div", scores, builder.op("Sub", 1.001, scores)))
        return builder.op("Concat", builder.slice(rows, 0, column, axis=2), logits, axis=2)

    return change


def transposed(builder, rows):
    return builder.op("Transpose", rows, perm=[0, 2, 1])


def assert_refused(proto, folder, head, reason):
    """Check the refusal of a stated head, and that without one the file is neither read so nor said to have it."""
    with pytest.raises(InputError, match=f"not those of the head '{head}': .*{reason}.*; "):
        load(saved(proto, folder, f"head: {head}"))
    with pytest.raises(InputError, match="not recognised") as refusal:
        load(saved(proto, folder))
    assert head not in suggested_heads(refusal.value)


def suggested_heads(error):
    match = re.search(r"if it is one of (.*), set `head`", str(error))
    return match[1].split(", ") if match else []


@pytest.fixture(scope="module")
def ultraface():
    return onnx.load(shared("models/onnx/ultraface_rfb320.onnx"))


def test_an_ssd_whose_boxes_are_still_offsets_is_refused_with_every_head(tmp_path, ultraface):
    nodes = ultraface.graph.node
    reshaped = {node.output[0] for node in nodes if node.op_type == "Reshape"}
    _, offsets = (node.output[0] for node in nodes if node.op_type == "Concat" and reshaped >= set(node.input))
    proto = with_output_changed(ultraface, lambda *_: offsets, index=1)
    assert_refused(proto, tmp_path, "ssd", "still offsets from priors")
    for head in ONNX_HEADS:
        with pytest.raises(InputError, match="export it") as refusal:
            load(saved(proto, tmp_path, f"head: {head}"))
        assert not suggested_heads(refusal.value)


@pytest.mark.parametrize(
    ("index", "change", "reason"),
    [
        (1, times(np.diag([320.0, 240, 320, 240])), "pixels, not fractions"),
        (1, times(TO_CENTRES), "negative sizes when read as corners"),
        (1, times(Y_FIRST), "y before x"),
        (1, times(np.eye(4)[[0, 2, 1, 3]]), "negative sizes"),
        (0, logits_from(0), "logits"),
        (0, times(np.eye(2)[::-1]), "background last"),
    ],
)
def test_an_ssd_with_other_outputs_is_refused(tmp_path, ultraface, index, change, reason):
    assert_refused(with_output_changed(ultraface, change, index), tmp_path, "ssd", reason)


@pytest.mark.parametrize("head", ["yolov5", "yolov8"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (times(np.diag(1 / np.array([416, 256, 416, 256]))), "fractions of the frame"),
        (times(np.eye(4) / 8), "no grid has been applied"),
        (times(np.eye(4) * 8), "outside the frame"),
        (times(TO_CORNERS), "corners, not centres"),
        (times(Y_FIRST), "y before x|outside the frame"),
        (logits_from(4), "logits"),
    ],
)
def test_a_yolo_with_other_outputs_is_refused(tmp_path, head, change, reason):
    changes = [transposed, change, transposed] if head == "yolov8" else [change]
    proto = yolo(head, 3)
    for each in changes:
        proto = with_output_changed(proto, each)
    assert_refused(proto, tmp_path, head, f"({reason})")


@pytest.mark.parametrize("layout", ["topk", "nms"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (times(TO_CENTRES), "negative sizes"),
        (times(np.eye(4) / 416), "fractions of the frame"),
        (times(np.eye(6)[[0, 1, 2, 3, 5, 4]]), "no scores"),
        (times(np.roll(np.eye(6), 2, axis=1)), "no scores"),
    ],
)
def test_finished_rows_of_another_form_are_refused(tmp_path, layout, change, reason):
    with pytest.raises(InputError, match=reason):
        load(saved(with_output_changed(yolo(layout, 3), change), tmp_path, "head: finished\nclass_count: 3"))


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "topk", "nms"])
@pytest.mark.parametrize("classes", [1, 2])
def test_a_seeded_yolo_takes_its_own_head_and_no_other(tmp_path, layout, classes):
    path = saved(yolo(layout, classes), tmp_path)
    recognised = load(path).provenance.head
    for head in ONNX_HEADS:
        path.write_text(f"weights: m.onnx\nhead: {head}")
        if head == recognised:
            assert load(path).class_count == classes
        else:
            with pytest.raises(InputError, match=f"it is recognised as '{recognised}'"):
                load(path)


def test_yolox_gets_its_grid_exactly_once(tmp_path):
    raw = onnx.load(shared("models/onnx/yolox_nano.onnx"))
    with pytest.raises(InputError, match="no grid has been applied"):
        load(saved(raw, tmp_path, "head: yolox_decoded"))
    decoded = with_output_changed(yolo("yolov8", 3), transposed)
    for scale in (1, 1 / 416):
        with pytest.raises(InputError, match="grid applied already"):
            load(saved(with_output_changed(decoded, times(np.eye(4) * scale)), tmp_path, "head: yolox"))


def test_a_head_with_other_pixels_is_taken_only_with_those_stated(tmp_path):
    proto = yolo("yolov5", 2)
    with pytest.raises(InputError, match=r"another `input\.std`"):
        load(saved(proto, tmp_path, "head: yolox_decoded"))
    assert load(saved(proto, tmp_path, "head: yolox_decoded\ninput: {std: 1}")).class_count == 2


def trained_queries(logits):
    """Return the outputs of 50 object queries that see nothing, with logits round these."""
    random = np.random.default_rng(0)
    return constant_model({"l": random.normal(logits, 0.3, (1, 50, len(logits))), "boxes": random.random((1, 50, 4))})


@pytest.mark.parametrize(
    ("logits", "right", "wrong"), [([-4, -4, 6], "detr", "rt_detr"), ([-4, -4, -4], "rt_detr", "detr")]
)
def test_logits_show_whether_they_are_for_a_softmax(tmp_path, logits, right, wrong):
    proto = trained_queries(logits)
    assert_refused(proto, tmp_path, wrong, "so they are for a s")
    assert load(saved(proto, tmp_path, f"head: {right}")).provenance.head == right


def test_detrs_logits_must_not_be_scores_already(tmp_path):
    proto = with_output_changed(queries(), lambda builder, logits: builder.op("Softmax", logits))
    with pytest.raises(InputError, match="scores already"):
        load(saved(proto, tmp_path, "head: detr"))


@pytest.mark.parametrize(
    ("changed", "reason"),
    [({"boxes": [[[8, 8, 40, 50]]]}, "pixels"), ({"scores": [[90]]}, "no scores"), ({"classes": [[0]]}, "ids from 1")],
)
def test_the_detection_api_with_other_outputs_is_refused(tmp_path, changed, reason):
    outputs = {"boxes": [[[0, 0, 1, 1]]], "scores": [[0.9]], "classes": [[1]]} | changed
    proto = constant_model({f"detection_{name}": value for name, value in outputs.items()})
    with pytest.raises(InputError, match=reason):
        load(saved(proto, tmp_path, "head: tf_detection_api\nclass_count: 2"))


def test_four_outputs_after_an_nms_of_pixels_are_no_tflite_ssd(tmp_path):
    builder = Builder()
    boxes = builder.constant([[[8.0, 8, 40, 50]]])
    kept = builder.op("NonMaxSuppression", boxes, [[[0.9]]], [10], [0.5])
    outputs = [builder.to_float(kept) for _ in range(4)]
    assert_refused(finish(builder, outputs), tmp_path, "tflite_ssd", "pixels, not fractions")


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_takes_the_descriptor_that_inspect_writes_and_no_other_head(tmp_path, name):
    weights = shared(f"models/{MODELS[name].file}")
    path = tmp_path / "m.yaml"
    command("inspect", weights, "--write-descriptor", path)
    model = load(path)
    frame = Frame(photo("faces"), "bgr8")
    assert_same(detect_on_cpu(model, frame), detect_on_cpu(load(weights), frame), pixels=1e-3, score=1e-5)
    for head in set(ONNX_HEADS) - {model.provenance.head} if weights.suffix == ".onnx" else ():
        path.write_text(f"weights: {weights}\nhead: {head}")
        with pytest.raises(InputError, match=f"it is recognised as '{model.provenance.head}'"):
            load(path)


@pytest.mark.extended
def test_a_transposed_yolov8_is_not_read_as_having_an_objectness(tmp_path):
    proto = with_output_changed(onnx.load(shared("models/onnx/yolov8n.onnx")), transposed)
    assert_refused(proto, tmp_path, "yolov5", "no objectness")
