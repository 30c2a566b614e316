"""Running the command line on a disk that fills."""

import subprocess
import sys
from functools import cache

import pytest

from support.machine import ROOT

# The disk exists only in this shell's mount namespace, so its files are copied in and out.
_ON_SMALL_DISK = """
size=$1 folder=$2; shift 2
mv "$folder" "$folder.real" && mkdir "$folder" && mount -t tmpfs -o "size=$size" small "$folder" || exit 99
cp -a "$folder.real/." "$folder" && rm -r "$folder.real"
"$@"; status=$?
cp -a "$folder" "$folder.real"; umount -l "$folder"; rmdir "$folder"; mv "$folder.real" "$folder"
exit $status
"""


@cache
def _mount_namespace():
    for flags in ("-m", "-rm"):
        if subprocess.run(["unshare", flags, "mount", "-t", "tmpfs", "x", "/tmp"], check=False).returncode == 0:
            return ["unshare", flags]
    return None


def on_small_disk(folder, size, *arguments):
    """Run `jsk-dl` while `folder` is a real file system of `size` bytes."""
    if not _mount_namespace():
        pytest.skip("needs a mount namespace, for a small disk")
    folder.mkdir(exist_ok=True)
    shell = [*_mount_namespace(), "sh", "-c", _ON_SMALL_DISK, "sh", size, folder]
    command = [*map(str, [*shell, sys.executable, "-m", "jsk_dl_perception", *arguments])]
    result = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return result
