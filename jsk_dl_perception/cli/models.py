"""`jsk-dl models`: list the catalog's models, or download some into the cache."""

import argparse
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from jsk_dl_perception.cli.common.outputs import STDOUT, add_json_flag, check_writable, write_json
from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.models.catalog import CATALOG, cache_folder, fetch
from jsk_dl_perception.models.model_files import model_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("action", nargs="?", choices=("list", "download"), default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="Catalog names. `list` without any lists all.")
    add_json_flag(parser, "models")


def run(options: argparse.Namespace) -> int:
    """Download the models if that is asked for, and list them."""
    for name in options.names:
        if name not in CATALOG:
            raise InputError(f"{name!r} is not in the catalog{did_you_mean(name, CATALOG)}: {', '.join(CATALOG)}")
    check_writable([options.json], (file for name in CATALOG for file in model_files(name)))
    if options.action == "download":
        if not options.names:
            raise InputError(f"say which models to download: {', '.join(CATALOG)}")
        for name in options.names:
            fetch(CATALOG[name])
    names = options.names or list(CATALOG)
    write_json(options.json, {"models": [_as_json(name) for name in names]})
    if options.json != STDOUT:
        _print_table(names)
    return 0


def _as_json(name: str) -> dict[str, object]:
    entry = CATALOG[name]
    return {
        "name": entry.name,
        "summary": entry.summary,
        "credit": entry.credit,
        "licence": entry.licence,
        "url": entry.url,
        "sha256": entry.sha256,
        "path": str(entry.path),
        "cached": entry.path.is_file(),
    }


def _print_table(names: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("name", "model", "credit", "licence", "cached"):
        table.add_column(title, no_wrap=title in ("name", "licence"))
    for name in names:
        entry = CATALOG[name]
        cached = "yes" if entry.path.is_file() else "no"
        table.add_row(entry.name, entry.summary, entry.credit, entry.licence, cached)
    Console().print(table)
    print(f"Cache: {cache_folder()}")
