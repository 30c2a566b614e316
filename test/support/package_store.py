"""Unpack each wheel only once, however many environments pip installs it into.

A package that pip has unpacked is linked into the store, and a wheel that holds its metadata alone is offered to pip
from then on. pip resolves, installs and uninstalls that as it would the real one, and the other files are linked in.
"""

import csv
import os
import shutil
import zipfile
from email import message_from_string

# Of two wheels of one version, pip takes the one with the higher build number.
BUILD_NUMBER = 999
MARKER = "STORED_AS"
PROJECT = "jsk_dl_perception"


class PackageStore:
    def __init__(self, folder):
        #: For pip's --find-links.
        self.wheels = folder / "wheels"
        self._files = folder / "files"
        self.wheels.mkdir(parents=True, exist_ok=True)
        self._files.mkdir(exist_ok=True)

    def complete(self, site_packages):
        """Call after each `pip install`: store the packages that are new, and fill in those that came as metadata."""
        installed = [info for info in site_packages.glob("*.dist-info") if not info.name.startswith(PROJECT)]
        for info in installed:
            if not (info / MARKER).exists():
                self._store(info)
        for info in installed:
            if (info / MARKER).exists() and not payload(info):
                self._fill_in(info)

    def _store(self, info):
        tags = [tag.split("-") for tag in message_from_string((info / "WHEEL").read_text()).get_all("Tag")]
        tag = "-".join(".".join(sorted(set(part))) for part in zip(*tags, strict=True))
        name = f"{info.stem}-{BUILD_NUMBER}-{tag}"
        wheel = self.wheels / f"{name}.whl"
        if wheel.exists():
            return
        # The other distribution's process may be storing the same package.
        own_name = f"{name}.{os.getpid()}"
        (self._files / own_name).mkdir(exist_ok=True)
        for file in payload(info):
            link(info.parent / file, self._files / own_name / file)
        with zipfile.ZipFile(self.wheels / own_name, "w") as archive:
            for file in ("METADATA", "WHEEL", "entry_points.txt"):
                if (info / file).exists():
                    archive.write(info / file, f"{info.name}/{file}")
            archive.writestr(f"{info.name}/{MARKER}", own_name)
            archive.writestr(f"{info.name}/RECORD", "".join(f"{file},,\n" for file in archive.namelist()))
        (self.wheels / own_name).rename(wheel)

    def _fill_in(self, info):
        stored = self._files / (info / MARKER).read_text()
        files = [path.relative_to(stored) for path in stored.rglob("*") if path.is_file()]
        for file in files:
            link(stored / file, info.parent / file)
        with (info / "RECORD").open("a", newline="") as record:
            csv.writer(record).writerows([file, "", ""] for file in files)


def payload(info):
    """Return a package's files in site-packages, but for its metadata and compiled Python."""
    with (info / "RECORD").open(newline="") as record:
        files = [row[0] for row in csv.reader(record)]
    return [file for file in files if not file.startswith(("..", info.name)) and "__pycache__" not in file]


def link(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    os.link(source, target)


def link_tree(source, target):
    """Replace a folder by hard links to another's files."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True, copy_function=os.link)
