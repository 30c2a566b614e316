"""`jsk-dl extract --best`: near duplicates, what is preferred, and the reasons."""

import gc
import json
import runpy

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from jsk_dl_perception.evaluation.extraction import selection
from jsk_dl_perception.evaluation.extraction.similarity import Thumbnail
from jsk_dl_perception.evaluation.inference.detector import FixedBackendDetector
from jsk_dl_perception.images.encodings import Frame
from support import bags, spotter
from support.machine import ROOT, shared
from support.scoring import command, refusal

# Too dark for the spotter to find anything in it.
TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 70, (20, 20), np.uint8), (320, 320))


def view(number=0, **squares):
    """Return a still scene with a grey spot at place `number`, and squares as colour=(column, brightness)."""
    pixels = np.dstack([TEXTURE] * 3)
    top, left = (12 * each for each in divmod(number, 26))
    pixels[200 + top : 208 + top, left : left + 8] = 170
    for colour, (column, brightness) in squares.items():
        pixels[40:80, 40 * column : 40 * column + 40] = np.array(spotter.BGR[colour]) // 255 * brightness
    return pixels


def bag_of(path, pictures):
    records = [(bags.CAMERA, bags.stamp(n), bags.image(each, n * 10**9)) for n, each in enumerate(pictures)]
    return bags.mcap_file(path, records)


def best(out, count, *arguments):
    """Return the reasons for each frame that is added, by its index. The terminal must show the same."""
    printed = command("extract", *arguments, "-o", out, "--best", count).out
    records = map(json.loads, (out / "extracted.jsonl").read_text().splitlines())
    added = [each for each in records if "reasons" in each and f"{each['image']}: " in printed]
    assert printed.splitlines()[:-1] == [f"{each['image']}: {'; '.join(each['reasons'])}" for each in added]
    return {each["frame"]: "; ".join(each["reasons"]) for each in added}


def through_camera(pixels, seed, gain=1.0, offset=0, noise=6, quality=70):
    seen = pixels * gain + offset + np.random.default_rng(seed).normal(0, noise, pixels.shape)
    _, data = cv2.imencode(".jpg", seen.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(data, cv2.IMREAD_COLOR)


@pytest.mark.parametrize("name", ["dog", "person"])
def test_noise_and_light_are_no_novelty_and_a_small_object_is(name):
    photo = cv2.imread(str(shared(f"data/photos/{name}.jpg")))

    def thumbnail(pixels, seed, **camera):
        return Thumbnail(Frame(through_camera(pixels, seed, **camera), "bgr8"))

    first = thumbnail(photo, 0)
    from_one_side = np.linspace(0.8, 1.1, photo.shape[1])[:, None]
    for camera in ({}, {"noise": 12}, {"quality": 50}, {"gain": 0.6}, {"offset": 20}, {"gain": from_one_side}):
        assert thumbnail(photo, 1, **camera).is_like(first), camera
    photo[400:412, 500:512] = 40, 60, 220
    changed = thumbnail(photo, 1, gain=0.9)
    assert not changed.is_like(first) and not first.is_like(changed)


def test_blurred_pictures_of_different_things_are_no_duplicates():
    blotches = np.random.default_rng(0).integers(0, 100, (30, 6, 8, 3), np.uint8)
    first, *others = (Thumbnail(Frame(cv2.resize(each, (320, 240)), "bgr8")) for each in blotches)
    assert not any(map(first.is_like, others))


def test_near_duplicates_never_reach_the_model_nor_the_folder(tmp_path, model, monkeypatch):
    stills = [through_camera(view(n // 8 % 3), n, gain=1 - n / 200) for n in range(32)]
    first = bag_of(tmp_path / "a/run", stills)
    second = bag_of(tmp_path / "b/run", [through_camera(view(n), 50 + n) for n in (1, 1, 2, 7)])
    calls = []
    detect = FixedBackendDetector.detect
    monkeypatch.setattr(
        FixedBackendDetector, "detect", lambda *given, **more: calls.append(1) or detect(*given, **more)
    )
    out = tmp_path / "out"
    assert list(best(out, 10, first, second, *model)) == [0, 8, 16, 3]
    # Once to choose each, and once for its labels.
    assert len(calls) == 8

    next(out.glob("images/*_8_*")).unlink()
    assert not best(out, 10, first, second, *model)
    third = bag_of(tmp_path / "c/run", [through_camera(view(n), 90 + n) for n in (7, 9, 0)])
    assert list(best(out, 10, third, *model)) == [1]


def test_without_a_model_the_most_different_views_are_taken(tmp_path):
    pictures = [*(view(n) for n in range(5)), *(view(n)[::-1].copy() for n in range(5))]
    chosen = best(tmp_path / "out", 2, bag_of(tmp_path / "run", pictures), "--format", "none")
    assert [index // 5 for index in chosen] == [0, 1] and all(each.startswith("new view") for each in chosen.values())


@pytest.mark.parametrize(("bias", "threshold"), [(-5.5, 0.25), (-9.5, 0.006)], ids=["usual", "low scores"])
def test_unsure_is_relative_to_the_threshold(bias, threshold, tmp_path, model):
    # The second model scores a full square 0.18, which a fixed band round 0.5 or 0.25 would take for the unsure one.
    network = spotter.build()
    (tensor,) = [each for each in network.graph.initializer if each.dims == [3] and -5.5 in numpy_helper.to_array(each)]
    tensor.CopyFrom(numpy_helper.from_array(np.full(3, bias, np.float32), tensor.name))
    onnx.save(network, tmp_path / "model.onnx")
    pictures = [view(n, red=(3, 144 if n == 5 else 255)) for n in range(8)]
    source = bag_of(tmp_path / "run", pictures)
    flags = ["--model", tmp_path / "model.onnx", "--device", "cpu", "--score-thresh", threshold]
    chosen = best(tmp_path / "out", 1, source, *flags)
    assert list(chosen) == [5] and chosen[5].startswith("unsure: red at ")


def test_the_frame_in_which_a_track_is_lost_is_preferred(tmp_path, model):
    pictures = [view(n, red=(3, 20 if n == 6 else 255)) for n in range(12)]
    chosen = best(tmp_path / "out", 1, bag_of(tmp_path / "run", pictures), *model, "--score-thresh", 0.7)
    assert chosen == {6: "flicker: red is lost and found again"}


def test_two_models_disagree_only_on_the_classes_that_both_name(tmp_path, model):
    squares = [{"red": (3, 255)}, {"blue": (5, 255)}, {"green": (1, 255)}, {"red": (6, 255)}]
    source = bag_of(tmp_path / "run", [view(n, **each) for n, each in enumerate(squares)])
    flags = [source, *model, "--score-thresh", 0.7, "--second-model", model[1], "--second-score-thresh", 0.7]
    chosen = best(tmp_path / "out", 4, *flags, "--second-label-names", "Red,blue,cup")
    disagreements = {index: each.partition(";")[0] for index, each in chosen.items() if "disagreement" in each}
    assert disagreements == dict.fromkeys([1, 2], f"disagreement: only {model[1].name} finds blue")
    assert list(best(tmp_path / "two", 2, *flags, "--second-label-names", "Red,blue,cup")) == [1, 2]
    other_names = ["--best", 1, "--second-label-names", "a,b,c"]
    assert "no class of the same name" in refusal("extract", *flags, "-o", tmp_path / "none", *other_names)
    assert "needs --best" in refusal("extract", *flags, "-o", tmp_path / "none")
    assert "best" in refusal("extract", source, "-o", tmp_path / "none", "--best", 0)
    assert not (tmp_path / "none").exists()


def test_frames_spread_over_objects_in_bounded_memory_and_a_second_run_goes_on(tmp_path, model, monkeypatch):
    monkeypatch.setattr(selection, "_MIN_CANDIDATES", 5)
    squares = [{"green": (1, 255)}] * 6 + [{"red": (3, 255)}] * 40 + [{"blue": (5, 255)}] * 6
    source = bag_of(tmp_path / "run", [view(n, **each) for n, each in enumerate(squares)])
    held = []
    choose = selection.Selector.choose

    def count_and_choose(selector):
        held.append(sum(type(each) is Thumbnail for each in gc.get_objects()))
        return choose(selector)

    monkeypatch.setattr(selection.Selector, "choose", count_and_choose)
    flags = [source, *model, "--score-thresh", 0.7]
    reasons = [*best(tmp_path / "out", 2, *flags).values(), *best(tmp_path / "out", 1, *flags).values()]
    assert sorted(reasons) == [f"new objects: 1 {name}" for name in ("blue", "green", "red")]
    assert held[0] <= 12


@pytest.mark.extended
def test_best_covers_more_labelled_objects_than_every(tmp_path, model):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/frame_selection.py"))
    video = benchmark["read_video"](shared("data/video/vtest.avi"), shared("data/video/vtest.mot.txt"))
    scenes = [(cv2.resize(pixels, (384, 288)), ids) for n, (pixels, ids) in enumerate(video) if n % 20 == 0]
    ids_by_frame = benchmark["write_bag"](tmp_path / "still.mcap", scenes, still_share=0.9, stops=2, seed=0)
    weights = ["--model", shared("models/onnx/yolox_nano.onnx"), "--label-names", "coco", "--device", "cpu"]
    chosen = best(tmp_path / "out", 8, tmp_path / "still.mcap", *weights)
    every = range(0, len(ids_by_frame), len(ids_by_frame) // 8)
    assert len(chosen) == len(every) == 8
    assert benchmark["covered"](ids_by_frame, chosen) > benchmark["covered"](ids_by_frame, every)
