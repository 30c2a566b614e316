"""OWL-ViT beside transformers: the real weights, and seeded ones of each size."""

import json
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jsk_dl_perception import Detector
from jsk_dl_perception.models.catalog import CATALOG
from support import owlvit
from support.machine import cached, jsk_dl, shared
from support.oracle import assert_same, clipped, rows_of

pytestmark = pytest.mark.timeout(1800)
WORDS = ["a dog", "a bicycle", "Person", "the dog's  red box", "2 CUPS", "café 犬"]
EVERY_BOX = {"label_names": WORDS, "score_thresh": 0.01, "max_detections": 10_000, "cpu_fallback": False}
BACKENDS = {
    "cpu": {"device": "cpu"},
    "cudnn-fp32": {"precision": "fp32"},
    "cuda-fp32": {"precision": "fp32", "use_cudnn": False},
    "cudnn-fp16": {"precision": "fp16"},
    "cuda-fp16": {"precision": "fp16", "use_cudnn": False},
}


@pytest.fixture
def transformers_rows(tmp_path):
    """A function that returns transformers' rows for each image file."""
    python = os.environ.get("JSK_DL_TEST_TORCH")
    if not python:
        pytest.skip("needs transformers: run scripts/test --peers")

    def run(folder, images, words, *flags):
        script = Path(__file__).with_name("tools") / "owlvit.py"
        command = [python, "-I", script, folder, tmp_path / "rows.npz", *images, *flags, "--words", *words]
        subprocess.run(command, check=True)
        return list(np.load(tmp_path / "rows.npz").values())

    return run


@pytest.fixture
def images(photos, tmp_path):
    """Files of a frame that is enlarged, and of one that is shrunk."""
    paths = [tmp_path / "small.png", tmp_path / "720p.png"]
    cv2.imwrite(str(paths[0]), photos[0])
    cv2.imwrite(str(paths[1]), cv2.resize(photos[1], (1280, 720)))
    return paths


def assert_agrees(model, images, expected, backend="cpu", max_pixels=0.5):
    with Detector(model, **EVERY_BOX, **BACKENDS[backend]) as detector:
        assert detector.rung == backend
        assert not detector.model_info.backend.cpu_part
        for path, rows in zip(images, expected, strict=True):
            pixels = cv2.imread(str(path))
            found = rows_of(detector.detect(pixels))
            rows = clipped(rows, pixels)
            if backend.endswith("fp16"):
                # Where two words are all but tied for a box, rounding may choose the other.
                found[:, 5] = rows[:, 5] = 0
            assert_same(found, rows, least=0.02, pixels=max_pixels, score=0.01)


def test_the_real_weights_give_transformers_boxes(transformers_rows, images):
    folder = CATALOG[cached("owlvit-base-patch32")].path.parent
    assert_agrees("owlvit-base-patch32", images, transformers_rows(folder, images, WORDS, "--backend", "pil"))


@pytest.mark.parametrize("size", ["tiny", "base-patch16", pytest.param("large-patch14", marks=pytest.mark.slow)])
def test_each_size_loads_from_the_files_that_transformers_saves(transformers_rows, images, tmp_path, size):
    saved = tmp_path / "saved"
    seeded = owlvit.write(tmp_path / "seeded", size)
    expected = transformers_rows(seeded, images[:1], WORDS, "--backend", "pil", "--save-again", saved)
    assert (saved / "tokenizer.json").exists()
    for weights in ("model.safetensors", "pytorch_model.bin"):
        assert_agrees(saved / weights, images[:1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "backends"),
    [
        pytest.param("base-patch32", list(BACKENDS)[1:], id="base-patch32"),
        pytest.param("base-patch16", ["cudnn-fp32", "cudnn-fp16"], id="base-patch16"),
        pytest.param("large-patch14", ["cudnn-fp32", "cudnn-fp16"], id="large-patch14"),
    ],
)
def test_seeded_weights_of_full_size_give_transformers_boxes_on_the_gpu(
    transformers_rows, images, tmp_path, size, backends
):
    folder = owlvit.write(tmp_path / size, size)
    expected = transformers_rows(folder, images, WORDS, "--backend", "pil")
    for backend in backends:
        print(size, backend)
        # With twice the layers, L/14 is rounded twice as often.
        max_pixels = 1 if (size, backend) == ("large-patch14", "cudnn-fp16") else 0.5
        assert_agrees(folder, images, expected, backend, max_pixels)


@pytest.mark.slow
def test_ap_with_cocos_names_is_that_of_transformers(transformers_rows, tmp_path):
    folder = CATALOG[cached("owlvit-base-patch32")].path.parent
    labels = shared("data/coco_val/instances.json")
    truth = COCO(labels)
    categories = truth.dataset["categories"]
    images = truth.dataset["images"]
    paths = [labels.with_name("images") / image["file_name"] for image in images]
    results = []
    for image, rows in zip(
        images, transformers_rows(folder, paths, [each["name"] for each in categories]), strict=True
    ):
        for left, top, right, bottom, score, class_id in rows.tolist():
            box = [left, top, right - left, bottom - top]
            category_id = categories[int(class_id)]["id"]
            results.append({"image_id": image["id"], "category_id": category_id, "bbox": box, "score": score})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()

    model = ("--model", "owlvit-base-patch32", "--label-names", "coco", "--device", "cpu")
    done = jsk_dl("eval", labels.with_name("images"), "--labels", labels, *model, "--json", "-")
    metrics = json.loads(done.stdout)["metrics"]
    print(f"measured: AP {metrics['AP']:.4f} and AP50 {metrics['AP50']:.4f}; transformers {evaluation.stats[:2]}")
    assert metrics["AP"] == pytest.approx(evaluation.stats[0], abs=0.01)
