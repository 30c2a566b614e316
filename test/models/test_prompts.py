"""From `label_names` to tokens. test/peers/test_owlvit.py compares the real tokenizer with transformers'."""

import json
import shutil

import pytest

from jsk_dl_perception import DetectorError, InputError
from jsk_dl_perception.models.prompts import PromptLimits, PromptTokenizer, read_phrases
from support.damage import assert_withstands, damaged_text
from support.owlvit import END, START

LIMITS = PromptLimits(length=16, vocabulary_size=600)


@pytest.fixture
def folder(owlvit, tmp_path):
    return shutil.copytree(owlvit, tmp_path / "model")


def tokens_of(folder, phrase):
    vocabulary = list(json.loads((folder / "vocab.json").read_text()))
    return [vocabulary[token_id] for token_id in PromptTokenizer(folder / "config.json", LIMITS).encode(phrase)]


@pytest.mark.parametrize(
    ("phrase", "tokens"),
    [
        ("a red cup", "a</w> red</w> cup</w>"),
        ("RED Cup", "red</w> cup</w>"),
        ("dog's 42", "dog</w> ' s</w> 4</w> 2</w>"),
        ("e\N{COMBINING ACUTE ACCENT}", "Ã ©</w>"),
        ("<|endoftext|>", "< |</w> e n do f t e x t</w> | ></w>"),
    ],
)
def test_a_phrase_is_split_as_clip_splits_it(owlvit, phrase, tokens):
    assert tokens_of(owlvit, phrase) == [START, *tokens.split(), END]


def test_a_phrase_that_is_too_long_is_refused_with_the_limit(owlvit):
    assert len(tokens_of(owlvit, "cup " * 14)) == 16
    with pytest.raises(InputError, match=r"'cup cup .*is too long: it has 15 tokens, and the limit is 14"):
        tokens_of(owlvit, "cup " * 15)
    with pytest.raises(InputError, match="too long; the limit is 14 tokens") as refusal:
        tokens_of(owlvit, "x" * 10**7)
    assert len(str(refusal.value)) < 200
    with pytest.raises(InputError, match="not UTF-8"):
        tokens_of(owlvit, "\udc8c")


@pytest.mark.parametrize("as_pairs", [False, True])
def test_tokenizer_json_gives_the_same_tokens_and_its_truncation_is_not_followed(folder, as_pairs):
    expected = tokens_of(folder, "a red box and a dog")
    _, *merges = (folder / "merges.txt").read_text().splitlines()
    model = {"vocab": json.loads((folder / "vocab.json").read_text()), "merges": merges}
    if as_pairs:
        model["merges"] = [merge.split() for merge in merges]
    (folder / "tokenizer.json").write_text(json.dumps({"truncation": {"max_length": 3}, "model": model}))
    (folder / "merges.txt").unlink()
    assert tokens_of(folder, "a red box and a dog") == expected


def test_files_from_a_checkout_on_windows_give_the_same_tokens(folder):
    expected = tokens_of(folder, "a red box")
    (folder / "merges.txt").write_text((folder / "merges.txt").read_text(), "utf-8-sig", newline="\r\n")
    assert tokens_of(folder, "a red box") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", None, "needs tokenizer.json beside it, or vocab.json and merges.txt"),
        ("merges.txt", "", "is not this model's tokenizer"),
        ("merges.txt", "#version: 0.2\nb o\nbo x</w>\n", "is not this model's tokenizer .* merges"),
        ("merges.txt", "<!DOCTYPE html>", "is not this model's tokenizer"),
        ("vocab.json", '{"a": 0}', "the model has 600 tokens"),
        ("vocab.json", "version https://git-lfs", r"vocab\.json is no JSON"),
        ("tokenizer.json", "{}", r"tokenizer\.json is not this model's tokenizer"),
    ],
)
def test_a_missing_or_wrong_tokenizer_is_refused(folder, name, content, message):
    (folder / name).unlink(missing_ok=True)
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        PromptTokenizer(folder / "config.json", LIMITS)


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
def test_a_damaged_tokenizer_is_read_or_refused(folder, name):
    original = (folder / name).read_bytes()

    def read(seed):
        (folder / name).write_bytes(damaged_text(original, seed) if seed else original)
        assert LIMITS.allows([PromptTokenizer(folder / "config.json", LIMITS).encode("a red cup")])

    assert_withstands(read, seeds=40)


def test_without_the_library_the_extra_is_named(owlvit, monkeypatch):
    monkeypatch.setattr("jsk_dl_perception.errors.find_spec", lambda _: None)
    with pytest.raises(DetectorError, match=r"needs the `text` extra.*pip install '\.\[text\]'"):
        PromptTokenizer(owlvit / "config.json", LIMITS)


def test_one_text_is_a_phrase_unless_it_names_a_file_or_a_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "person").mkdir()
    (tmp_path / "things").write_text("\ufeffa\N{NO-BREAK SPACE}cup\r\nbackground \r\n\r\n")
    assert read_phrases("person") == ("person",)
    assert read_phrases("things") == ("a cup", "background")
    assert read_phrases(["things", "St. Bernard"]) == ("things", "St. Bernard")
    assert len(read_phrases("coco")) == 80


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "finds what you name, so it needs label_names"),
        ("thnigs.txt", "neither a file nor"),
        ([" ", ""], "needs label_names"),
        (["cup"] * 513, "513 phrases, but the limit is 512"),
    ],
)
def test_bad_phrases_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_phrases(given)
