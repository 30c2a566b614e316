"""OWL-ViT's files, and its graph on the GPU's kernels. test/peers/test_owlvit.py compares it with transformers."""

import json
import shutil
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jsk_dl_perception import InputError
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cpu import CpuRunner
from jsk_dl_perception.graph.numpy_session import NumpySession
from jsk_dl_perception.models.limits import MAX_PROMPTS
from jsk_dl_perception.models.loading import aspect_matching_canvas
from jsk_dl_perception.models.model_files import model_files
from jsk_dl_perception.models.text_encoder import PromptEncoder
from support import pytorch_files
from support.damage import assert_withstands, damaged_fields
from support.emulator import EmulatedRunner
from support.exports import load
from support.networks import noise, prepare
from support.oracle import assert_same, table_of

FRAME = noise(100, 60)
PROMPTS = [(598, 513, 599), (598, 320, 519, 515, 599), (598, 517, 599)]


@pytest.fixture
def folder(owlvit, tmp_path):
    return shutil.copytree(owlvit, tmp_path / "model")


def params_for(model, prompts=PROMPTS):
    embeddings = PromptEncoder(model.text_encoder, threads=1).encode(prompts)
    return DetectionParams(score_thresh=0, nms_thresh=1, max_detections=100, prompt_embeddings=embeddings)


def rows_on_cpu(model):
    return table_of(CpuRunner(model, 1).run(FRAME, params_for(model)))


def change_config(folder, part, **values):
    config = json.loads((folder / "config.json").read_text())
    config[part].update(values)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("where", "precision", "pixels", "score"),
    [
        ("emulated", "fp16", 0.1, 0.002),
        pytest.param("emulated", "fp32", 0.001, 1e-5, marks=pytest.mark.extended),
        pytest.param("gpu", "fp16", 0.1, 0.002, marks=pytest.mark.gpu),
        pytest.param("gpu", "fp32", 0.001, 1e-5, marks=pytest.mark.gpu),
    ],
)
def test_each_frame_of_a_batch_gets_the_cpus_boxes_for_its_own_prompts(owlvit, where, precision, pixels, score):
    model = load(owlvit)
    runner = EmulatedRunner(model, precision, capacity=2) if where == "emulated" else prepare(where, model, precision)
    most = [(598, 520, 599)] * (MAX_PROMPTS - 1) + PROMPTS[:1]
    for prompts_by_frame in ([most, PROMPTS], [PROMPTS[1:2], PROMPTS[::-1]]):
        jobs = [(FRAME, params_for(model, prompts)) for prompts in prompts_by_frame]
        for job, result in zip(jobs, runner.run_batch(jobs), strict=True):
            assert len(result) == 36
            assert_same(table_of(result), table_of(CpuRunner(model, 1).run(*job)), 0, pixels, score)


def test_on_a_gpu_that_leaves_its_linear_layers_to_cudnn_they_keep_their_activation(owlvit):
    model = load(owlvit)
    runner = EmulatedRunner(model, "fp16", use_tiles=False)
    assert all(step.for_cudnn for step in runner.plan.convolutions)
    assert_same(table_of(runner.run(FRAME, params_for(model))), rows_on_cpu(model), least=0, pixels=0.1, score=0.002)


def test_a_box_keeps_only_its_best_prompt(owlvit):
    model = load(owlvit)
    runner = CpuRunner(model, 1)
    alone = [table_of(runner.run(FRAME, params_for(model, [prompt]))) for prompt in PROMPTS]
    together = table_of(runner.run(FRAME, replace(params_for(model), multi_label=True)))

    def by_box(rows):
        return rows[np.lexsort(rows[:, :4].T)]

    scores = np.array([by_box(rows)[:, 4] for rows in alone])
    assert by_box(together)[:, 4] == pytest.approx(scores.max(axis=0), abs=1e-6)
    assert by_box(together)[:, 5].tolist() == scores.argmax(axis=0).tolist()
    assert len(set(together[:, 5])) == 3


def test_an_embedding_depends_on_neither_its_neighbours_nor_onnx_runtime(owlvit, monkeypatch):
    text_encoder = load(owlvit).text_encoder
    others = [(598, 320, token_id, 599) for token_id in range(63)]
    together = PromptEncoder(text_encoder, 1).encode([*others, *PROMPTS])[len(others) :]
    monkeypatch.setattr("jsk_dl_perception.models.text_encoder.open_session", lambda graph, _: NumpySession(graph, ""))
    alone = [PromptEncoder(text_encoder, 1).encode([prompt])[0] for prompt in PROMPTS]
    np.testing.assert_allclose(together, alone, atol=1e-5)


def test_only_recent_embeddings_are_remembered(owlvit):
    encoder = PromptEncoder(load(owlvit).text_encoder, 1)
    assert encoder.look_up(PROMPTS) is None
    first = encoder.encode(PROMPTS)
    np.testing.assert_array_equal(encoder.look_up(PROMPTS), first)
    for token_id in range(64):
        encoder.encode([(token_id,), *PROMPTS])
    assert encoder.look_up(PROMPTS) is None
    np.testing.assert_array_equal(encoder.encode(PROMPTS), first)


def test_every_way_to_name_the_files_gives_the_same_model(owlvit, tmp_path):
    expected = rows_on_cpu(load(owlvit / "model.safetensors"))
    # The hub's cache has links to files with no suffix.
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for index, path in enumerate(owlvit.iterdir()):
        (snapshot / path.name).symlink_to(shutil.copy(path, tmp_path / str(index)))
    old = shutil.copytree(owlvit, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: pytorch_files.tensor(values) for name, values in load_file(owlvit / "model.safetensors").items()}
    pytorch_files.write_zip(old / "pytorch_model.bin", pytorch_files.members(OrderedDict(tensors)))
    (tmp_path / "m.yaml").write_text("weights: old/pytorch_model.bin\nhead: owlvit\ninput: {size: 48}")
    for path in (snapshot, old, old / "config.json", tmp_path / "m.yaml"):
        np.testing.assert_array_equal(rows_on_cpu(load(path)), expected)
    assert {old / "config.json", old / "vocab.json", old / "merges.txt"} < set(model_files(str(old)))


@pytest.mark.parametrize(
    ("part", "values", "message"),
    [
        ("vision_config", {"image_size": 64}, "36 patches do not fit the image_size 64"),
        ("vision_config", {"num_hidden_layers": 3}, "has 2 layers, but its config.json says 3"),
        ("text_config", {"num_attention_heads": 5}, "5 attention heads to a width of 24"),
        ("text_config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, part, values, message):
    change_config(folder, part, **values)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_other_faults_of_the_files_are_named(folder):
    for lines, message in [("input: {size: 96}", r"only at its own input\.size"), ("class_count: 2", "no class_count")]:
        (folder / "m.yaml").write_text(f"weights: model.safetensors\n{lines}")
        with pytest.raises(InputError, match=message):
            load(folder / "m.yaml")
    with pytest.raises(InputError, match="match_aspect needs a fully convolutional model"):
        aspect_matching_canvas(load(folder))

    tensors = load_file(folder / "model.safetensors")
    tensors["owlvit.text_projection.weight"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match="text encoder's output is not finite"):
        params_for(load(folder))
    save_file(
        {name: values for name, values in tensors.items() if "box_head" not in name}, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"no tensor box_head\.dense0\.weight"):
        load(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4])
    with pytest.raises(InputError, match="cut off"):
        load(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "owlv2"}')
    with pytest.raises(InputError, match=r"OWL-ViT with an intact config\.json beside it"):
        load(folder)


def test_a_damaged_config_is_read_or_refused(folder):
    config = json.loads((folder / "config.json").read_text())

    def read(seed):
        (folder / "config.json").write_text(json.dumps(damaged_fields(config, seed)))
        load(folder)

    assert_withstands(read, seeds=60)
