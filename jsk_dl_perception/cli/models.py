"""`jsk-dl models`: the catalog and its cache."""

import argparse

from rich.console import Console
from rich.table import Table

from jsk_dl_perception.cli.common.outputs import add_json_flag, json_stream
from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.models.catalog import CATALOG, cache_folder, fetch

_FIELDS = ("name", "summary", "credit", "licence", "url", "sha256")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("action", nargs="?", choices=("list", "download"), default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="Catalog names. `list` without any lists all.")
    add_json_flag(parser, "models")


def run(options: argparse.Namespace) -> int:
    """List or download."""
    for name in options.names:
        if name not in CATALOG:
            raise InputError(f"{name!r} is not in the catalog{did_you_mean(name, CATALOG)}: {', '.join(CATALOG)}")
    entries = [CATALOG[name] for name in options.names or CATALOG]
    if options.action == "download":
        if not options.names:
            raise InputError(f"say which models to download: {', '.join(CATALOG)}")
        for entry in entries:
            fetch(entry)
    if options.json:
        with json_stream(options.json, {}, "models") as add:
            for entry in entries:
                facts = {field: getattr(entry, field) for field in _FIELDS}
                add({**facts, "path": str(entry.path), "cached": entry.path.is_file()})
    if options.json != "-":
        table = Table("name", "model", "credit", "licence", "cached", box=None, pad_edge=False)
        table.columns[0].no_wrap = table.columns[3].no_wrap = True
        for entry in entries:
            table.add_row(
                entry.name, entry.summary, entry.credit, entry.licence, "yes" if entry.path.is_file() else "no"
            )
        Console().print(table)
        print(f"Cache: {cache_folder()}")
    return 0
