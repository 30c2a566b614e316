"""Pre-labels keep their mark until a person removes it, and a score against them is shown as agreement."""

import csv
import json
import re

import pytest

from support import bags
from support.scoring import command, result_of

NOTE = "agreement with a model's labels, not accuracy: 25 of 25 frames are model-labelled"


@pytest.fixture
def bag(tmp_path):
    return bags.mcap_file(tmp_path / "run", bags.frames(range(8)))


def edit(path, old, new):
    path.write_text(re.sub(old, new, path.read_text()))


def unmark(out, label_format, stem):
    """Remove one image's mark, as docs/extract.md says."""
    if label_format == "coco":
        content = json.loads((out / "instances.json").read_text())
        content["info"].setdefault("corrected_images", []).append(f"{stem}.png")
        (out / "instances.json").write_text(json.dumps(content))
    elif label_format == "voc":
        edit(out / f"Annotations/{stem}.xml", "<annotation>model-labelled.*</annotation>", "")
    elif label_format == "yolo":
        edit(out / "model_labelled.txt", f"images/{stem}.png\n", "")
    else:
        edit(out / f"images/{stem}.json", '"model-labelled": true', '"model-labelled": false')


@pytest.mark.parametrize("label_format", ["coco", "voc", "yolo", "labelme"])
def test_the_mark_is_each_images_own(label_format, bag, tmp_path, model):
    out = tmp_path / "out"

    def marked(source=bag, labels=out):
        result = result_of("eval", source, "--labels", labels, *model)
        count = result["labels"]["model_labelled_frames"]
        assert (result["metrics_note"] is None) == (count == 0)
        return count

    command("extract", bag, "-o", out, "--format", label_format, "--every", 4, *model)
    first, second = sorted(out.rglob("*.png"))
    unmark(out, label_format, first.stem)
    assert (marked(), marked(first)) == (1, 0)
    command("pack", out, "--labels", out, "-o", tmp_path / "packed.mcap")
    assert marked(tmp_path / "packed.mcap", tmp_path / "packed.mcap") == 1
    unmark(out, label_format, second.stem)
    assert marked() == 0
    command("extract", bag, "-o", out, "--every", 2, *model)
    inside = {"coco": "instances.json", "voc": "Annotations", "yolo": "data.yaml", "labelme": "images"}[label_format]
    assert marked() == marked(labels=out / inside) == 2


def test_every_output_of_eval_and_compare_says_so(tmp_path, model):
    # With fewer frames, a comparison has no interval and so no verdict.
    bag = bags.mcap_file(tmp_path / "run", bags.frames(range(25)))
    out = tmp_path / "out"
    command("extract", bag, "-o", out, *model)
    files = {flag: tmp_path / flag[2:] for flag in ("--json", "--report", "--csv")}
    flags = [word for pair in files.items() for word in pair]

    def assert_note_comes_first(text, figure):
        assert 0 <= text.replace("&#39;", "'").find(NOTE) < text.index(figure)

    outcome = command("eval", bag, "--labels", out, *model, *flags, "--min-ap", 0.5)
    assert_note_comes_first(outcome.out, "AP ")
    assert_note_comes_first(files["--report"].read_text(), "</b>AP")
    assert f"--min-ap checks {NOTE}" in outcome.log
    assert json.loads(files["--json"].read_text())["metrics_note"] == NOTE
    assert {row["note"] for row in csv.DictReader(files["--csv"].read_text().splitlines())} == {NOTE}

    sides = ["--label-names", "red,green,blue", "--label-names", "blue,green,red"]
    printed = command("compare", bag, "--labels", out, *model, *sides, *flags[:4]).out
    page = files["--report"].read_text()
    assert_note_comes_first(printed, "AP ")
    assert_note_comes_first(page, "AP of B less A")
    for text in (printed, page):
        assert "A agrees more with the model that labelled" in text and "is better" not in text
    assert json.loads(files["--json"].read_text())["metrics_note"] == NOTE

    edit(out / "instances.json", '"model_labelled": true', '"model_labelled": false')
    outcome = command("eval", bag, "--labels", out, *model, *flags, "--min-ap", 0.5)
    assert not any("agreement" in text for text in (outcome.out, outcome.log, *(f.read_text() for f in files.values())))
