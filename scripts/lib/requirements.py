"""Print what setup.py requires, with the extras in the comma-separated argument."""

import runpy
import sys
from pathlib import Path

import setuptools

metadata = {}
setuptools.setup = metadata.update
runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
extras = [line for extra in sys.argv[1].split(",") if extra for line in metadata["extras_require"][extra]]
print(*metadata["install_requires"], *extras, sep="\n")
