"""`jsk-dl extract` on several recordings, and on a folder that it made before."""

import json
import shutil
import signal

import cv2
import pytest
import yaml
from pycocotools.coco import COCO

from support import bags
from support.bags import frames, picture, stamp
from support.disks import on_small_disk
from support.label_tools import read
from support.labels import folder_of
from support.machine import start_python, wait_for
from support.scoring import command, refusal, result_of, tp_fn_fp
from support.videos import video

FORMATS = ["coco", "voc", "yolo", "labelme"]
MANIFEST = "extracted.jsonl"


def bag(path, first=0, count=4):
    """Write a bag whose stamps are those of every other, and whose square starts at place `first`."""
    records = [(bags.CAMERA, stamp(n), bags.compressed(picture(first + n), stamp(n))) for n in range(count)]
    return bags.mcap_file(path, records)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def image_names(folder):
    return sorted(file.name for file in folder.rglob("*.png"))


def scored(out, model, *sources):
    """Return how many frames of these sources get labels from the folder, all of which must be the right ones."""
    result = result_of("eval", *sources, "--labels", out, *model)
    count = result["frames"]["labelled"]
    assert tp_fn_fp(result) == [count, 0, 0]
    return count


@pytest.mark.parametrize("kind", ["bag", "video", "images"])
def test_recordings_of_one_name_each_get_their_own_labels_even_after_a_move(kind, tmp_path, model):
    sources = []
    for robot, first in (("a", 0), ("b", 20)):
        folder = tmp_path / "project" / robot
        folder.mkdir(parents=True)
        if kind == "bag":
            sources.append(bag(folder / "run", first))
        elif kind == "video":
            sources.append(video(folder / "run.avi", 4, first))
        else:
            sources.append(folder_of(folder / "run", {f"{n}.png": picture(first + n) for n in range(4)}))
    out = tmp_path / "project/out"
    command("extract", sources[0], "-o", out, "--format", "yolo", *model)
    assert "2 images with 2 model-labelled" in command("extract", *sources, "-o", out, "--every", 2, *model).out
    assert len(set(image_names(out))) == 6
    assert [scored(out, model, *each) for each in (sources, sources[1:], [out])] == [6, 2, 6]
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    sources = [moved / source.relative_to(tmp_path / "project") for source in sources]
    assert scored(moved / "out", model, *sources) == 6
    assert "Wrote 0 images" in command("extract", *sources, "-o", moved / "out", "--every", 2, *model).out


def test_a_recording_that_cannot_be_read_does_not_cost_the_others(tmp_path, model):
    (tmp_path / "bad.avi").write_text("no video")
    outcome = command("extract", tmp_path / "bad.avi", bag(tmp_path / "run"), "-o", tmp_path / "out", *model, status=2)
    assert "bad.avi" in outcome.log and "Wrote 4 images" in outcome.out
    assert "bad.avi" in refusal("extract", tmp_path / "bad.avi", "-o", tmp_path / "other", *model)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("label_format", [*FORMATS[1:], "none"])
def test_files_stay_as_they_are_and_deleted_frames_stay_away(label_format, tmp_path, model):
    source = bag(tmp_path / "run", count=6)
    out = tmp_path / "out"
    command("extract", source, "-o", out, "--format", label_format, "--every", 2, *model)
    for file in list(out.rglob("*_200000000.*")):
        file.unlink()
    for file in out.rglob("*_400000000.[!p]*"):
        file.write_bytes(file.read_bytes() + b"\r\n")
    before = contents(out)
    assert "3 were taken before" in command("extract", source, "-o", out, *model).out
    after = contents(out)
    grown = {file.name for file in before if after[file] != before[file]}
    assert grown == ({MANIFEST, "model_labelled.txt"} if label_format == "yolo" else {MANIFEST})
    assert len(image_names(out)) == 5 and not list(out.rglob("*_200000000.*"))
    # The same frames in another kind of bag.
    command("extract", bags.ros1(tmp_path / "copy", frames(range(6))), "-o", out, *model)
    assert len(image_names(out)) == 5


def test_all_of_a_coco_file_that_a_tool_has_rewritten_survives(tmp_path, model):
    out = tmp_path / "out"
    command("extract", bag(tmp_path / "a/run"), "-o", out, *model)
    path = out / "instances.json"
    content = json.loads(path.read_text())
    content |= {"info": {"contributor": "研究室"}, "licenses": [{"id": 0}]}
    content["categories"] = [{"id": "70", "name": "Red", "colour": 1}, {"id": 3.0, "name": "cup"}]
    for image, annotation in zip(content["images"], content["annotations"], strict=True):
        image |= {"id": image["id"] * 10, "file_name": f"images\\{image['file_name']}", "license": 0}
        annotation |= {"id": str(image["id"]), "image_id": image["id"], "category_id": "70", "attributes": {"a": None}}
    # Its annotation is left behind, and must not pass to a new image.
    deleted = content["images"].pop()
    (out / deleted["file_name"].replace("\\", "/")).unlink()
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-16")

    command("extract", tmp_path / "a/run.mcap", bag(tmp_path / "b/run", 20), "-o", out, *model)
    after = json.loads(path.read_text())
    for key in ("categories", "images", "annotations"):
        assert after[key][: len(content[key])] == content[key]
    assert after["licenses"] == content["licenses"] and after["info"]["contributor"] == "研究室"
    assert after["categories"][2:] == [{"id": 71, "name": "green"}, {"id": 72, "name": "blue"}]
    added = [(each["id"], each["image_id"], each["category_id"]) for each in after["annotations"][4:]]
    assert added == [(n, n, "70") for n in range(41, 45)]
    result = result_of("eval", out, "--labels", out, *model)
    assert (tp_fn_fp(result), result["labels"]["model_labelled_frames"]) == ([7, 0, 0], 4)


@pytest.mark.parametrize("label_format", FORMATS)
def test_classes_keep_their_ids_and_a_class_that_was_not_looked_for_is_reported(label_format, tmp_path, model):
    first = ["a cup: red, small", "赤い 箱", "no"]
    second = ['the "007" #1', "No", "赤い 箱"]
    out = tmp_path / "out"
    for number, names in enumerate((first, second)):
        (tmp_path / "names.txt").write_text("\n".join(names))
        sources = [bag(tmp_path / f"{number}/run", 20 * number, 2)]
        flags = ["--format", label_format, "--label-names", tmp_path / "names.txt"]
        log = command("extract", *sources, "-o", out, *flags, *model).log
    assert f"were not labelled for {second[0]!r}" in log and f"does not look for the folder's {first[0]!r}" in log
    labels = read(out)
    objects = sorted(labels.names[frame.objects["class_id"].item()] for frame in labels.frames)
    assert objects == [first[0]] * 2 + [second[0]] * 2
    listed = (out / "labels.txt").read_text().splitlines() if label_format == "labelme" else labels.names
    assert listed == [*first, second[0]]
    lacking = sorted(problem.partition("without looking for ")[2].partition(";")[0] for problem in labels.problems)
    assert lacking == [first[0], second[0]]


@pytest.mark.parametrize("edited", ["# ours\nval: other\nnames:\n  0: blue\n", "names: [blue]\nnc: 1\nval: other\n"])
def test_an_edited_data_yaml_keeps_its_keys_and_agrees_with_labelimgs_classes(edited, tmp_path, model):
    out = tmp_path / "out"
    command("extract", bag(tmp_path / "a/run", count=1), "-o", out, "--format", "yolo", *model)
    (out / "data.yaml").write_text(edited)
    (out / "labels/classes.txt").write_text("blue\r\ncup\r\n")
    command("extract", bag(tmp_path / "b/run", 20, 1), "-o", out, *model)
    text = (out / "data.yaml").read_text()
    content = yaml.safe_load(text)
    assert content["names"] == dict(enumerate(["blue", "cup", "red", "green"]))
    assert (content["val"], content.get("nc", 4), "# ours" in text) == ("other", 4, "# ours" in edited)
    assert (out / "labels/classes.txt").read_text().split() == list(content["names"].values())
    assert next(out.glob("labels/b_run-*")).read_text().startswith("2 ")
    (out / "labels/classes.txt").write_text("cup\n")
    assert "number the classes differently" in refusal("extract", tmp_path / "b/run.mcap", "-o", out, *model)


@pytest.mark.parametrize("label_format", ["coco", "voc", "none"])
def test_a_folder_without_a_manifest_is_added_to(label_format, tmp_path, model):
    first, second = bag(tmp_path / "a/run"), bag(tmp_path / "b/run", 20)
    out = tmp_path / "out"
    command("extract", first, "-o", out, "--format", label_format, "--every", 2, *model)
    (out / MANIFEST).unlink()
    # As if another machine had decoded the frames.
    for image in out.rglob("*_000000000.png"):
        cv2.imwrite(str(image), cv2.imread(str(image)) | 1)
    assert "Wrote 4 images" in command("extract", second, "-o", out, *model).out
    if label_format != "none":
        assert (scored(out, model, first, second), scored(out, model, second)) == (6, 4)
    assert "2 were taken before" in command("extract", first, "-o", out, *model).out
    assert len(image_names(out)) == 8
    if label_format != "none":
        assert scored(out, model, first, second) == 8


@pytest.mark.parametrize("label_format", ["coco", "voc"])
def test_a_frame_that_was_deleted_before_there_was_a_manifest_stays_away(label_format, tmp_path, model):
    source = bag(tmp_path / "run")
    out = tmp_path / "out"
    command("extract", source, "-o", out, "--format", label_format, *model)
    (out / MANIFEST).unlink()
    next(out.rglob("*.png")).unlink()
    assert "Wrote 0 images" in command("extract", source, "-o", out, *model).out


def test_labels_that_a_tool_has_renamed_still_join_after_more_are_added(tmp_path, model):
    source = bag(tmp_path / "run")
    out = tmp_path / "out"
    command("extract", source, "-o", out, "--every", 2, *model)
    path = out / "instances.json"
    path.write_text(path.read_text().replace('"file_name": "', '"file_name": "images/5f3a9c1e-'))
    assert "Wrote 2 images" in command("extract", source, "-o", out, *model).out
    assert scored(out, model, source) == scored(out, model, out) == 4


def test_other_folders_and_other_formats_are_refused_untouched(tmp_path, model):
    source = bag(tmp_path / "run")
    out = tmp_path / "out"
    folder_of(out / "images", {"cat.png": picture(0)})
    assert "did not make it" in refusal("extract", source, "-o", out, *model)
    (out / "instances.json").write_text('{"images": [], "annotations": [], "categories": []}')
    assert "did not make it" in refusal("extract", source, "-o", out, *model)
    shutil.rmtree(out)

    command("extract", source, "-o", out, "--every", 2, *model)
    (out / "instances.json").write_text('{"images": [')
    before = contents(out)
    assert "was made with --format coco" in refusal("extract", source, "-o", out, "--format", "yolo", *model)
    assert "instances.json is not valid JSON" in refusal("extract", source, "-o", out, *model)
    assert "in the output folder" in refusal("extract", out, "-o", out, *model)
    assert contents(out) == before


@pytest.mark.extended
def test_a_kill_loses_no_label_and_the_next_run_repairs_the_folder(tmp_path, model):
    out = tmp_path / "out"
    command("extract", bag(tmp_path / "first", 20), "-o", out, *model)
    labels = (out / "instances.json").read_bytes()
    source = bags.humble(tmp_path / "run", frames([9]) * 3000)
    process = start_python("-m", "jsk_dl_perception", "extract", source, "-o", out, *model)
    wait_for(lambda: len(image_names(out)) > 8)
    process.kill()
    process.wait()
    assert (out / "instances.json").read_bytes() == labels
    with (out / MANIFEST).open("a") as manifest:
        manifest.write('{"image": "cut o')
    assert "Wrote 3 images" in command("extract", source, "-o", out, "--every", 1000, *model).out
    assert len(image_names(out)) == scored(out, model, out) == 7 and not list(out.rglob(".*"))


@pytest.mark.extended
def test_what_a_person_saves_during_a_run_is_kept(tmp_path, model):
    out = tmp_path / "out"
    command("extract", bag(tmp_path / "first", 20), "-o", out, *model)
    source = bags.humble(tmp_path / "run", frames([9]) * 3000)
    process = start_python("-m", "jsk_dl_perception", "extract", source, "-o", out, *model)
    wait_for(lambda: len(image_names(out)) > 6)
    path = out / "instances.json"
    path.write_text(path.read_text().replace('"iscrowd"', '"checked": true, "iscrowd"'))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    annotations = list(COCO(str(path)).anns.values())
    assert sum("checked" in each for each in annotations) == 4 and len(annotations) == len(image_names(out)) > 6


@pytest.mark.extended
@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_a_full_disk_loses_nothing_and_the_next_run_goes_on(label_format, tmp_path, model):
    out = tmp_path / "disk/out"
    command("extract", bag(tmp_path / "first", 50), "-o", out, "--format", label_format, *model)
    source = bag(tmp_path / "run", count=40)
    result = on_small_disk(out.parent, 150_000, "extract", source, "-o", out, *model)
    assert result.returncode == 2 and "No space left on device" in result.stderr
    assert 4 < scored(out, model, out) == len(image_names(out)) < 44
    command("extract", source, "-o", out, *model)
    assert scored(out, model, out) == len(image_names(out)) == 44
