"""`--json FILE`: written as results come, and valid however the command ends."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TextIO

from ..paths import expand, writing


@contextmanager
def json_stream(target: str, head: dict[str, Any], key: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Write `head` with a list under `key`, whose items are given one by one. The target `-` is standard output."""
    path = expand(target)
    with nullcontext() if target == "-" else writing(path):
        file: TextIO = sys.stdout if target == "-" else path.open("w", encoding="utf-8")
    separator = "\n"

    def write(text: str) -> None:
        with nullcontext() if target == "-" else writing(path):
            file.write(text)
            file.flush()

    def add(item: dict[str, Any]) -> None:
        nonlocal separator
        text, separator = separator + json.dumps(item), ",\n"
        write(text)

    try:
        write(json.dumps({**head, key: []}).removesuffix("]}"))
        yield add
    finally:
        write("\n]}\n")
        if file is not sys.stdout:
            file.close()
