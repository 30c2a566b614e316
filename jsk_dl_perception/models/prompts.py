"""The prompts of an open-vocabulary model: from the user's `label_names` to the tokens that its text encoder takes."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import InputError, one_line, require_extra
from jsk_dl_perception.files import expand_path, read_text
from jsk_dl_perception.models.limits import MAX_PROMPTS
from jsk_dl_perception.models.names import BUILT_IN_NAMES, read_names
from jsk_dl_perception.models.owlvit_files import MAX_FILE_BYTES, read_json, tokenizer_files

#: The token ids of one prompt, with those of its start and its end. A blank name has none, and finds nothing.
Prompt = tuple[int, ...]
_START = "<|startoftext|>"
_END = "<|endoftext|>"
# Each byte, within a word and at its end, and the two above. Every other token is made by one merge.
_UNMERGED_TOKENS = 2 * 256 + 2
# CLIP's words: an English contraction, a run of letters, one digit, or a run of other marks.
_WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
# No token is nearly as long, so a longer phrase is refused before time is spent on it.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_CHARACTERS_SHOWN = 80


@dataclass(frozen=True)
class PromptLimits:
    """What a text encoder can take."""

    #: The most tokens of a prompt, with its start and its end.
    length: int
    #: Token ids are below this.
    vocabulary_size: int

    def allows(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether the prompts are within the limits, and not all blank."""
        token_ids = [token_id for prompt in prompts for token_id in prompt]
        if not token_ids or len(prompts) > MAX_PROMPTS or max(map(len, prompts)) > self.length:
            return False
        return min(token_ids) >= 0 and max(token_ids) < self.vocabulary_size


def read_phrases(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the phrases that `label_names` stands for. Raises InputError if there is none, or too many.

    A single text is itself the phrase, unless it names a built-in set or a file, or looks like a path.
    """
    if given and isinstance(given, str) and not _is_source_of_names(given):
        given = [given]
    phrases = tuple(" ".join(name.split()) for name in read_names(given or ()))
    if not any(phrases):
        raise InputError("this model finds what you name, so it needs label_names, such as 'cup,red box'")
    if len(phrases) > MAX_PROMPTS:
        raise InputError(f"label_names has {len(phrases)} phrases, but the limit is {MAX_PROMPTS}")
    return phrases


def _is_source_of_names(text: str) -> bool:
    # A mistyped path must not become a thing to look for.
    return text in BUILT_IN_NAMES or "/" in text or "." in text or os.path.isfile(expand_path(text))


class PromptTokenizer:
    """CLIP's tokenizer, from the files beside a model's config. Raises DetectorError if it cannot be made."""

    def __init__(self, config: Path, limits: PromptLimits) -> None:
        require_extra("text", "tokenizers")
        self._limits = limits
        files = tokenizer_files(config)
        if not all(map(os.path.exists, files)):
            raise InputError(f"{config} needs tokenizer.json beside it, or vocab.json and merges.txt")
        try:
            vocabulary, merges = _read_vocabulary_and_merges(files)
            if sorted(vocabulary.values()) != list(range(limits.vocabulary_size)):
                raise ValueError(f"the model has {limits.vocabulary_size} tokens, and this has others")
            # With too few, as in a file that is cut off, words would silently get other tokens.
            if len(merges) != len(vocabulary) - _UNMERGED_TOKENS:
                raise ValueError(f"{len(merges)} merges do not make {len(vocabulary)} tokens")
            self._start = vocabulary[_START]
            self._end = vocabulary[_END]
            self._tokenizer = _make_tokenizer(vocabulary, merges)
        except InputError:
            raise
        # The library's errors have no common base.
        except Exception as error:
            names = " with ".join(map(str, files))
            raise InputError(f"{names} is not this model's tokenizer ({one_line(error)}); download it again") from None

    def encode(self, phrase: str) -> Prompt:
        """Return a phrase's tokens. Raises InputError if they are too many, since a cut phrase means something else."""
        if not phrase:
            return ()
        limit = self._limits.length - len((self._start, self._end))
        shown = repr(phrase[:_MAX_CHARACTERS_SHOWN])
        if len(phrase) > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"label_names: {shown}... is too long; the limit is {limit} tokens")
        try:
            phrase.encode()
        except UnicodeEncodeError:
            raise InputError(f"label_names: {shown} is not UTF-8 text") from None
        tokens = self._tokenizer.encode(phrase).ids
        if len(tokens) > limit:
            raise InputError(
                f"label_names: {shown} is too long: it has {len(tokens)} tokens, and the limit is {limit}. "
                "A common English word is one token"
            )
        return self._start, *tokens, self._end


def _read_vocabulary_and_merges(files: Sequence[Path]) -> tuple[dict[str, int], list[Any]]:
    if len(files) == 1:
        # The rest of this file may hold a truncation, with which a long phrase would be cut without a word.
        model = read_json(files[0])["model"]
        return model["vocab"], model["merges"]
    vocabulary = read_json(files[0])
    lines = read_text(files[1], MAX_FILE_BYTES).split("\n")
    return vocabulary, [line.strip() for line in lines if line.strip() and not line.startswith("#version")]


def _make_tokenizer(vocabulary: dict[str, int], merges: list[Any]) -> Any:
    """Return the library's tokenizer for CLIP's byte-pair encoding. It has no special tokens, so text stays text."""
    from tokenizers import Tokenizer

    words = {"type": "Split", "pattern": {"Regex": _WORD_PATTERN}, "behavior": "Removed", "invert": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, as_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "end_of_word_suffix": "</w>"},
    }
    tokenizer = Tokenizer.from_str(json.dumps(description))
    # From the library's version 1 on, only a compiled one encodes. Humble's Python 3.10 gets an earlier version.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
