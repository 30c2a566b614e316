"""The memory files and file descriptors that a process holds."""

import os
from contextlib import suppress
from pathlib import Path


def memory_files(name, process="self"):
    """Return the inodes of the memory files of this name that a process has open or mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if f"/memfd:{name}" in line}
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"/memfd:{name}"):
                inodes.add(link.stat().st_ino)
    return inodes


def open_descriptors(process="self"):
    """Return the numbers of a process's file descriptors."""
    return set(map(int, os.listdir(f"/proc/{process}/fd")))
