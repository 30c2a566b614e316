"""Stored choices of kernels."""

import pytest

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.tuning import Tuning, read_tuning, tuning_path
from support.networks import Network

#: As version 1 is written. It must stay readable.
STORED = """{
 "format_version": 1,
 "on_cudnn": {"48x8x24": true},
 "tiles": {"1 of 24x6x8 to 16x6x8 by 3x3, direct":
  ["conv_direct_256_64_4_1_3_0_1", "gone", "conv_direct_64_64_4_1_4_1_1"]}
}
"""


def two_layers(filters=20, seed=0):
    net = Network()
    net.normal(seed)
    return net.values_as_boxes(net.conv(net.conv(net.image, 3, filters), filters, 16, (3, 3), pads=[1] * 4))


def read(tmp_path, content):
    (tmp_path / "t.json").write_bytes(content)
    return read_tuning(tmp_path / "t.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stored_choices_replace_the_rules_where_they_can(encoding, tmp_path):
    tuning = read(tmp_path, STORED.replace("\n", "\r\n").encode(encoding))
    assert tuning.note == f"tuned by {tmp_path / 't.json'}"
    assert read(tmp_path, tuning.encode()) == tuning
    default = Hardware(use_cudnn=True, use_tiles=True)
    tuned = Hardware(use_cudnn=True, use_tiles=True, tuning=tuning)
    assert [step.for_cudnn for step in compile_model(two_layers(), "fp16", default).convolutions] == [False, False]
    first, second = compile_model(two_layers(), "fp16", tuned).convolutions
    assert (first.for_cudnn, second.for_cudnn) == (True, False)
    assert tuned.best_tile(second.spec, 1).pixels == 256 != default.best_tile(second.spec, 1).pixels
    # A tile that no longer exists, one that this GPU cannot run, and a size that was not timed.
    for batch_size in (2, 3, 4):
        assert tuned.best_tile(second.spec, batch_size) == default.best_tile(second.spec, batch_size)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (STORED[:60], "Unterminated string"),
        ("", "Expecting value"),
        ("[]", "it is not a tuning"),
        ("[" * 100_000, "recursion"),
        (STORED.replace("true", '"no"'), "it is not a tuning"),
        (STORED.replace(": 1,", ": 2,"), "its format_version is not 1"),
    ],
    ids=["cut", "empty", "list", "deep", "flag", "version"],
)
def test_a_damaged_file_is_named_and_left_out(content, cause, tmp_path):
    tuning = read(tmp_path, content.encode())
    assert (tuning.on_cudnn, tuning.tiles) == ({}, {})
    assert str(tmp_path / "t.json") in tuning.note and cause in tuning.note


def test_a_file_is_for_one_gpu_rung_size_and_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    path = tuning_path("../Orin 16", "cudnn-fp16", two_layers(), (8, 6))
    assert path.parent == tmp_path / "tuning/-Orin-16"
    assert read_tuning(path) == Tuning()
    assert tuning_path("../Orin 16", "cudnn-fp16", two_layers(seed=5), (8, 6)) == path
    assert path not in {
        tuning_path("../Orin 8", "cudnn-fp16", two_layers(), (8, 6)),
        tuning_path("../Orin 16", "cuda-fp16", two_layers(), (8, 6)),
        tuning_path("../Orin 16", "cudnn-fp16", two_layers(filters=32), (8, 6)),
        tuning_path("../Orin 16", "cudnn-fp16", two_layers(), (8, 8)),
    }
