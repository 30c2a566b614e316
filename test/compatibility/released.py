"""Generated inputs, the package run as a process, and comparison with the stored outputs of release 0.1.0."""

import json
import os
import re
import runpy
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "stored"
NAMES = ("red", "green", "blue")
# The label, the BGR colour and the top left corner of each 16-pixel square.
SQUARES = (
    ("red", (0, 0, 255), (16, 16)),
    ("red", (0, 0, 220), (32, 16)),
    ("green", (0, 200, 0), (80, 48)),
    ("red", (0, 240, 255), (96, 0)),
    ("blue", (170, 0, 0), (48, 64)),
)
ON_CPU = "--model model.onnx --device cpu"

needs_eval = pytest.mark.skipif(not find_spec("pycocotools"), reason="needs the eval extra")


def write_model(path):
    """Write a seeded detector with YOLOv8's output layout, which scores each cell of an 8x8 grid by its colour."""
    random = np.random.RandomState(0)
    colours = (20 * np.eye(3) - 4)[:, :, None, None] / 64
    boxes = np.full((1, 4, 84), 12.0)
    boxes[0, 1::-1, :64] = np.indices((8, 8)).reshape(2, 64) * 8 + 4
    constants = {
        "kernel": colours + random.normal(0, 0.001, (3, 3, 8, 8)),
        "bias": np.full(3, -11),
        "coarse": np.zeros((1, 3, 20)),
        "boxes": boxes + random.uniform(-0.5, 0.5, boxes.shape),
    }
    initializers = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()]
    initializers.append(numpy_helper.from_array(np.array([1, 3, 64], np.int64), "shape"))
    nodes = [
        helper.make_node("Conv", ["images", "kernel", "bias"], ["logits"], strides=[8, 8]),
        helper.make_node("Sigmoid", ["logits"], ["cells"]),
        helper.make_node("Reshape", ["cells", "shape"], ["fine"]),
        helper.make_node("Concat", ["fine", "coarse"], ["scores"], axis=2),
        helper.make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 64, 64])]
    outputs = [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 7, 84])]
    graph = helper.make_graph(nodes, "colours", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"names": str(dict(enumerate(NAMES)))})
    onnx.save(model, path)
    return path


def frame(index=0):
    """A black 128x96 bgr8 frame with the squares, which get darker as the index grows."""
    pixels = np.zeros((96, 128, 3), np.uint8)
    for _, colour, (left, top) in SQUARES:
        pixels[top : top + 16, left : left + 16] = np.maximum(np.array(colour) - index, 0)
    return pixels


def write_bitmap(path, pixels):
    """Write a BMP file without a codec, since a training checkpoint holds a hash of each image file's bytes."""
    height, width, _ = pixels.shape
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + pixels.size, 54, 40, width, height, 1, 24)
    path.write_bytes(header + pixels[::-1].tobytes())


def write_images(folder, labels, count=5, suffix=".png"):
    """Write frames and their COCO labels. The last square has no label, and one label has no square."""
    folder.mkdir()
    objects = [(name, corner) for name, _, corner in SQUARES[:-1]] + [("blue", (8, 64))]
    images = []
    annotations = []
    for index in range(count):
        path = folder / f"{'abcdefghij'[index]}{suffix}"
        if suffix == ".bmp":
            write_bitmap(path, frame(index))
        else:
            cv2.imwrite(str(path), frame(index))
        images.append({"id": index + 10, "file_name": path.name, "width": 128, "height": 96})
        for name, (left, top) in objects:
            ids = {"id": len(annotations) + 1, "image_id": index + 10, "category_id": NAMES.index(name) + 1}
            annotations.append(ids | {"bbox": [left - 3, top - 3, 22, 22], "area": 484, "iscrowd": 0})
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES, 1)]
    labels.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def console_scripts():
    """The entry point of each executable in setup.py, by name."""
    given = {}
    with patch.dict(sys.modules, setuptools=SimpleNamespace(setup=given.update, find_packages=dict)):
        runpy.run_path(str(ROOT / "setup.py"))
    return dict(line.replace(" ", "").split("=") for line in given["entry_points"]["console_scripts"])


class Workspace:
    """A folder with a model, images and labels, in which commands run with a cache and a worker of their own."""

    def __init__(self, folder, runtime):
        self.folder = folder
        self.environment = os.environ | {
            "JSK_DL_RUNTIME_DIR": str(runtime),
            "JSK_DL_CACHE_DIR": str(folder / "cache"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        write_model(folder / "model.onnx")
        write_images(folder / "images", folder / "labels.json")

    def python(self, *arguments, status=0, **variables):
        """Run Python, and check its exit status."""
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment | variables, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def run(self, line, status=0, **variables):
        """Run `jsk-dl` with the words of the line."""
        return self.python("-m", "jsk_dl_perception", *line.split(), status=status, **variables)

    def script(self, name, line, status=0):
        """Run a console script through its entry point."""
        module, function = console_scripts()[name].split(":")
        code = f"import sys, {module} as module; sys.exit(module.{function}())"
        return self.python("-c", code, *line.split(), status=status)

    def json(self, line, status=0, **variables):
        """Run `jsk-dl`, and return what `--json -` prints."""
        return self._parse(self.run(f"{line} --json -", status, **variables).stdout)

    def read(self, name):
        """Return the content of a JSON file."""
        return self._parse((self.folder / name).read_text())

    def _parse(self, text):
        # The stored outputs were written in /tmp/x.
        return json.loads(text.replace(str(self.folder), "/tmp/x"))


def help_texts(workspace, commands):
    """The `--help` of each command, from one process."""
    code = """
import contextlib, io, json, runpy, sys
texts = {}
for command in sys.argv[1:]:
    sys.argv[1:] = [command, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module("jsk_dl_perception", run_name="__main__")
    texts[command] = text.getvalue()
print(json.dumps(texts))
"""
    return json.loads(workspace.python("-c", code, *commands).stdout)


def flags_in(text):
    """Whether each flag of a help text takes a value."""
    flags = {}
    for line in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        spellings = line.split(", ")
        for spelling in spellings:
            flags[spelling.split()[0]] = " " in spellings[-1]
    return flags


def stored(name):
    """The content of a stored JSON file."""
    return json.loads((STORED / name).read_text())


def assert_includes(actual, released, where="", tolerance=1e-4):
    """Assert that every released key is there with its value. `<number>` and `<text>` stand for any of that type."""
    problem = f"{where}: {actual!r}, but the release has {released!r}"
    if isinstance(released, dict):
        assert isinstance(actual, dict), problem
        for key, value in released.items():
            assert key in actual, f"{where}.{key} is missing"
            assert_includes(actual[key], value, f"{where}.{key}", tolerance)
    elif isinstance(released, list):
        assert isinstance(actual, list) and len(actual) == len(released), problem
        for index, value in enumerate(released):
            assert_includes(actual[index], value, f"{where}[{index}]", tolerance)
    elif released == "<number>":
        assert type(actual) in (int, float), problem
    elif released == "<text>":
        assert isinstance(actual, str), problem
    elif isinstance(released, float):
        assert type(actual) in (int, float), problem
        assert actual == pytest.approx(released, rel=tolerance, abs=tolerance), problem
    else:
        assert type(actual) is type(released) and actual == released, problem
