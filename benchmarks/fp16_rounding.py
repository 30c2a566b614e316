"""What FP16 does to OWL-ViT's boxes, scores and AP, measured without a GPU by rounding in ONNX Runtime.

    python benchmarks/fp16_rounding.py owlvit-base-patch32 coco_val/images coco_val/instances.json

The operands and the results of the matrix products that the GPU runs in FP16 are rounded to FP16. Sums, layer norms,
the residual stream and the last layers stay in FP32, as they do there. With --gpu, the real FP16 engine is measured in
the same way, which shows how near the rounding comes to it. The words are the labels' class names.
"""

import argparse
import contextlib
import io
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from onnx import TensorProto, numpy_helper
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jsk_dl_perception.engines.backends import backend_named
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.engines.results import to_source
from jsk_dl_perception.graph.ir import Builder
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.images.preprocess import fit_to_canvas
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model
from jsk_dl_perception.models.model import PROMPT_EMBEDDINGS
from jsk_dl_perception.models.prompts import PromptTokenizer
from jsk_dl_perception.models.text_encoder import PromptEncoder

# The GPU runs a product with fewer columns in FP32.
MIN_FP16_COLUMNS = 16


def with_rounding(model):
    graph = model.graph.graph
    builder = Builder(model.graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    prompts = {node.output[0] for node in graph.node if PROMPT_EMBEDDINGS in node.input}
    softmax_inputs = {node.input[0] for node in graph.node if node.op_type == "Softmax"}
    logits = {node.input[0] for node in graph.node if node.output[0] in softmax_inputs}

    def rounded(name):
        if name in constants:
            return builder.constant(numpy_helper.to_array(constants[name]).astype(np.float16).astype(np.float32))
        # ONNX Runtime would drop two casts that undo each other, so a Reshape stands between them.
        half = builder.op("Cast", name, to=TensorProto.FLOAT16)
        return builder.to_float(builder.op("Reshape", half, builder.op("Shape", half)))

    def is_fp16(node):
        if node.op_type != "MatMul":
            return node.op_type == "Conv"
        weights = constants.get(node.input[1])
        return weights.dims[1] >= MIN_FP16_COLUMNS if weights else node.input[1] not in prompts

    for node in graph.node:
        if not is_fp16(node):
            builder.nodes.append(node)
            continue
        operands = [rounded(name) for name in node.input]
        product = builder.op(node.op_type, *operands)
        builder.nodes[-1].attribute.extend(node.attribute)
        # Attention's logits never leave the registers.
        builder.op("Identity", product if node.output[0] in logits else rounded(product), output=node.output[0])
    return replace(model, graph=builder.finish(graph.input, graph.output))


def average_precision(truth, found_by_image):
    category_ids = [category["id"] for category in truth.dataset["categories"]]
    rows = [
        [image_id, *box[:2], *(box[2:] - box[:2]), score, category_ids[class_id]]
        for image_id, found in found_by_image.items()
        for box, score, class_id in zip(found.boxes[:100], found.scores, found.class_ids, strict=False)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
        evaluation.params.imgIds = list(found_by_image)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def errors(exact, other, score_thresh):
    """Return how far the nearest of the other boxes is from each one above the threshold: in pixels, and in score."""
    exact = exact[exact.scores > score_thresh]
    pixels = np.abs(exact.boxes[:, None] - other.boxes).max(axis=2)
    scores = np.abs(exact.scores[:, None] - other.scores)
    nearest = (pixels + 100 * scores).argmin(axis=1)
    return np.column_stack([pixels[np.arange(len(exact)), nearest], scores[np.arange(len(exact)), nearest]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("labels")
    parser.add_argument("--count", type=int, help="Of the images.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()

    truth = COCO(options.labels)
    words = [category["name"] for category in truth.dataset["categories"]]
    descriptor = resolve_model(options.model)
    model = import_model(descriptor)
    tokenizer = PromptTokenizer(Path(descriptor.config), model.text_encoder.limits)
    embeddings = PromptEncoder(model.text_encoder, options.threads).encode([tokenizer.encode(each) for each in words])
    params = DetectionParams(0.001, nms_thresh=1, max_detections=10_000, prompt_embeddings=embeddings)
    runners = {"FP32": CpuRunner(model, options.threads), "rounded": CpuRunner(with_rounding(model), options.threads)}
    if options.gpu:
        from jsk_dl_perception.engines.cuda.runtime.engine import CudaEngine

        runners["the GPU's FP16"] = CudaEngine(0).prepare(model, backend_named("cudnn-fp16"))

    found = {name: {} for name in runners}
    for image in truth.dataset["images"][: options.count]:
        frame = Frame(cv2.imread(str(options.images / image["file_name"])), "bgr8")
        transform = fit_to_canvas(frame.size, model.canvas)
        for name, runner in runners.items():
            found[name][image["id"]] = to_source(runner.run(frame, params), transform, words)

    exact = found.pop("FP32")
    print(f"FP32: AP {average_precision(truth, exact):.4f}")
    for name, other in found.items():
        pixels, scores = np.concatenate([errors(exact[key], other[key], model.thresholds.score) for key in exact]).T
        print(
            f"{name}: AP {average_precision(truth, other):.4f}; of {len(pixels)} boxes above the model's threshold, "
            f"the median, the 99th percentile and the worst are off by "
            f"{np.percentile(pixels, [50, 99, 100]).round(3)} px and {np.percentile(scores, [50, 99, 100]).round(5)}"
        )


if __name__ == "__main__":
    main()
