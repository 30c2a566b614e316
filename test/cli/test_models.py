"""`jsk-dl models`."""

import json

from support.machine import jsk_dl


def test_the_catalog_is_listed_with_licences_and_what_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    (tmp_path / "models").mkdir()
    (tmp_path / "models/yolox_s.onnx").touch()
    assert jsk_dl("models").stdout.count("Apache-2.0") == 6
    listed = json.loads(jsk_dl("models", "--json", "-").stdout)["models"]
    assert {model["name"]: model["cached"] for model in listed} == {
        "yolox-nano": False,
        "yolox-tiny": False,
        "yolox-s": True,
        "ssd-mobilenet-v1": False,
        "detr-resnet-50": False,
        "owlvit-base-patch32": False,
    }


def test_an_unknown_name_is_bad_input():
    result = jsk_dl("models", "download", "yolox-nanno")
    assert result.returncode == 2 and "did you mean 'yolox-nano'" in result.stderr
