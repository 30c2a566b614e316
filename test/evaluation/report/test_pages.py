"""The HTML reports, and names that must stay text in them."""

import csv
from html.parser import HTMLParser

import pytest

from support import bags
from support.bags import GROUND_TRUTH, square
from support.labels import coco, folder_of
from support.scoring import command, result_of
from support.spotter import scene


class Page(HTMLParser):
    """The tags, links and texts of an HTML file. An event handler counts as a link."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src") or name.startswith("on")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_one_file_that_shows_the_mistakes(labelled_bag, model, tmp_path):
    command("eval", labelled_bag, "--labels", GROUND_TRUTH, *model, "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert len(page.links) == 2 and all(link.startswith("data:image/jpeg;base64,/9j/") for link in page.links)
    assert page.texts.count("run.mcap frame 4, stamp 1700000000.400000000") == 2
    assert {"missed red", "red 0.92", "Timeline", "Confusion"} <= set(page.texts) and "polyline" in page.tags


def test_odd_names_stay_text_in_reports_tables_and_paths(tmp_path, model):
    names = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", "../../up"]
    file = '"><script>{0}.png'
    (tmp_path / "names.txt").write_text("\n".join(names))
    images = folder_of(tmp_path / "images", {file: scene(("red", 0, 0), ("green", 80, 0), ("blue", 160, 0))})
    labels = coco(tmp_path / "l", {file: [(name, square(20)) for name in names], "../../<script>.png": []}, names)
    model = (*model, "--label-names", tmp_path / "names.txt")
    out = tmp_path / "a/b/out"
    command("eval", images, "--labels", labels, *model, "--report", out / "eval.html", "--csv", out / "classes.csv")
    command("compare", images, *model, "--score-thresh", 0.99, "--score-thresh", 0.5, "--report", out / "compare.html")
    for page in map(Page, (out / "eval.html", out / "compare.html")):
        assert "script" not in page.tags and file in page.texts and any(names[0] in text for text in page.texts)
    with (out / "classes.csv").open() as table:
        assert [row["name"] for row in csv.DictReader(table)] == [names[0], f"'{names[1]}", names[2]]
    message = bags.compressed(scene(("red", 0, 0)), 1, "../../../y.png")
    path = bags.humble(tmp_path / "run", [("/../../../x", 1, message)])
    before = set(tmp_path.rglob("*"))
    command("extract", path, "-o", out / "voc", "--format", "voc", *model)
    made = {str(path.relative_to(out)) for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    assert made == {
        "voc/JPEGImages/x_0_000000001.png",
        "voc/Annotations/x_0_000000001.xml",
        "voc/class_names.txt",
        "voc/extracted.jsonl",
    }
    assert result_of("eval", path, "--labels", out / "voc", *model)["metrics"]["AP"] == pytest.approx(1)
