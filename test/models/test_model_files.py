"""Listing the files of a model without loading it."""

import os
import subprocess

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jsk_dl_perception.models.external_data import external_data_files
from jsk_dl_perception.models.model_files import model_files
from support import spotter as spotters
from support.damage import damaged_bytes
from support.machine import start_python


def save_with_a_file_for_each_tensor(path):
    """Save a model that has tensors in every place where ONNX allows external ones."""

    def tensor(name):
        return numpy_helper.from_array(np.ones(3, np.float32), name)

    def constant(name):
        return helper.make_node("Constant", [], [name], value=tensor(name), scale=0.5)

    def graph(name, nodes=()):
        return helper.make_graph([constant(f"{name}_constant"), *nodes], name, [], [], [tensor(f"{name}_重み")])

    node = helper.make_node("Custom", [], [], body=graph("body"), bodies=[graph("listed")], values=[tensor("values")])
    function = helper.make_function("local", "f", [], [], [constant("in_function")], [])
    model = helper.make_model(graph("main", [node]), functions=[function])
    helper.set_model_props(model, {"location": "Tokyo"})
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def test_all_that_onnx_has_written_is_listed(tmp_path):
    model = save_with_a_file_for_each_tensor(tmp_path / "m.onnx")
    files = model_files(str(model))
    assert len(files) == 9 and sorted(files) == sorted(tmp_path.iterdir())


def test_a_damaged_onnx_file_gives_a_list(tmp_path):
    model = save_with_a_file_for_each_tensor(tmp_path / "m.onnx")
    intact = model.read_bytes()
    counts = set()
    for seed in range(300):
        model.write_bytes(damaged_bytes(intact, seed))
        counts.add(len(external_data_files(model)))
    assert (min(counts), max(counts)) == (0, 8)


def test_a_descriptor_brings_its_weights_its_config_and_its_names(tmp_path):
    texts = {
        "m.yaml": "weights: m_best.weights\nlabel_names: obj.data",
        "m_best.weights": "numbers",
        "m.cfg": "[net]",
        "obj.data": "names = data/obj.names",
        "obj.names": "cup",
        "own.txt": "mug",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    files = [tmp_path / name for name in texts]
    assert model_files(str(tmp_path / "m.yaml"), str(tmp_path / "own.txt")) == files
    assert model_files(str(tmp_path / "m_best.weights"), ["own.txt"]) == files[1:3]
    (tmp_path / "m.cfg").unlink()
    assert model_files(str(tmp_path / "m.yaml"), "coco") == [*files[:2], *files[3:5]]


def test_a_missing_file_and_a_pipe_are_listed_unread(tmp_path):
    for name in ("m.yaml", "obj.data"):
        os.mkfifo(tmp_path / name)
    for name in ("m.yaml", "missing.onnx"):
        assert model_files(str(tmp_path / name), str(tmp_path / "obj.data")) == [tmp_path / name, tmp_path / "obj.data"]


def test_a_catalog_model_is_its_place_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    (file,) = model_files("yolox-nano")
    assert (file.parent, file.suffix, list(tmp_path.iterdir())) == (tmp_path / "models", ".onnx", [])


def test_it_loads_neither_onnx_nor_its_runtime(tmp_path):
    script = f"""
import sys
from jsk_dl_perception.models.model_files import model_files
print(len(model_files({str(spotters.write(tmp_path / "m.onnx"))!r})), {{"onnx", "onnxruntime"}} & set(sys.modules))
"""
    assert start_python("-c", script, stdout=subprocess.PIPE).communicate()[0] == "1 set()\n"
