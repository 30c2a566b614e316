"""The advice for a setting that does not exist."""

import re

import pytest

from jsk_dl_perception.cli.main import build_parser
from jsk_dl_perception.settings import LAUNCHED
from jsk_dl_perception.unknown_settings import advice
from support.machine import ROOT

KNOWN = [*LAUNCHED, "image", "name", "namespace"]


@pytest.mark.parametrize("page", ["from-jsk-perception.md", "from-darknet-ros.md", "from-yolo-ros.md"])
def test_each_parameter_in_the_manual_gets_the_name_that_stands_beside_it(page):
    table = (ROOT / "docs" / page).read_text().split("## Parameters")[1].split("\n## ")[0]
    checked = 0
    for theirs, ours in re.findall(r"^\|([^|]*)\|([^|]*)\|", table, re.MULTILINE):
        for name in re.findall(r"`([^`]+)`", re.sub(r"\(.*?\)", "", theirs)):
            if name.lstrip("~") in KNOWN:
                continue
            hint = advice(name, KNOWN, "`{}`".format)
            named = hint.removeprefix("; here it is called ")
            assert page in hint or named in ours or "config" in name, (name, hint)
            assert hint
            checked += 1
    assert checked >= 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--threshold 0.5", "--threshold 0.5; here it is called --score-thresh"),
        ("--gpu=0", "--gpu=0; here it is called --device"),
        ("--score_thresh 0.5", "(did you mean --score-thresh?)"),
        ("--use-3d", "unrecognized arguments: --use-3d\n"),
    ],
)
def test_an_unknown_flag_is_refused_with_our_name(capsys, words, message):
    arguments = ["detect", "a.jpg", *words.split()]
    with pytest.raises(SystemExit, match="2"):
        build_parser(arguments).parse_args(arguments)
    assert message in capsys.readouterr().err
