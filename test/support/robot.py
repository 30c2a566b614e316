"""A stand-in for a robot: Ubuntu's Python with apt's packages, and a workspace in which the README is followed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support.machine import ROOT
from support.package_store import PackageStore, link_tree

SOURCES = ("jsk_dl_perception", "config", "launch", "resource")
SOURCE_FILES = ("package.xml", "pyproject.toml", "setup.cfg", "setup.py")
# Debian's cv_bridge is compiled for NumPy 1, like ROS's, and fails as that does under NumPy 2.
DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")
CV_BRIDGE = ("cv_bridge", "sensor_msgs", "std_msgs", "geometry_msgs", "genpy", "genmsg")


def readme_commands():
    """Return the README's commands that make the environment, install, build and source."""
    block = (ROOT / "README.md").read_text().split("## Install on a robot")[1].split("```")[1]
    _, _rosdep, *commands, _launch = block.splitlines()
    return commands


class Robot:
    def __init__(self, distro):
        folder = Path(os.environ["JSK_DL_TEST_INSTALL"])
        self._store = PackageStore(folder / "store")
        self._folder = folder / distro
        self._system = self._folder / "usr"
        self._make_venv, self._install, self._build, self._source = readme_commands()
        self._saved = set()
        self.workspace = self._folder / "workspace"
        self.venv = self.workspace / ".venv"

        left_out = ("PYTHON", "AMENT_", "COLCON_", "ROS_", "LD_LIBRARY_PATH", "VIRTUAL_ENV")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)} | {
            "PATH": f"{self._system}/bin:/usr/bin:/bin",
            "ROS_DISTRO": distro,
            "OPENBLAS_NUM_THREADS": "1",
            "PIP_COMPILE": "0",
            "PIP_FIND_LINKS": f"{self._store.wheels} {os.environ.get('PIP_FIND_LINKS', '')}".strip(),
            "PYTHONNOUSERSITE": "1",
            # Linked files keep their times, so each module is compiled once.
            "PYTHONPYCACHEPREFIX": str(self._folder / "pycache"),
        }
        shutil.rmtree(self.workspace, ignore_errors=True)
        self._copy_source()
        self._make_system(os.environ[f"JSK_DL_TEST_PYTHON_{distro.upper()}"], ROOT / f"scripts/lib/ubuntu/{distro}.txt")

    def run(self, command):
        """Run a shell command in the workspace, and return what it printed."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(["bash", "-ec", command], cwd=self.workspace, env=self._environment, **options)
        assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}"
        return result.stdout

    def pip(self, command):
        """Run a command that installs into the virtual environment."""
        self.run(command)
        self._store.complete(self.site_packages)

    @property
    def site_packages(self):
        return next(self.venv.glob("lib/python3*/site-packages"))

    def install(self, *steps):
        """Leave a new environment into which each step's extras have been installed in turn."""
        saved = self._folder / "saved" / "+".join(["venv", *steps])
        if steps in self._saved:
            link_tree(saved, self.venv)
            return
        if steps:
            self.install(*steps[:-1])
            self.pip(re.sub(r"\[\w+\]", f"[{steps[-1]}]" if steps[-1] else "", self._install, count=1))
        else:
            shutil.rmtree(self.venv, ignore_errors=True)
            self.run(self._make_venv)
            # Ubuntu's venv module brings Ubuntu's pip and, up to Python 3.11, its setuptools.
            seeds = [name for name in ("pip", "setuptools") if (self.site_packages / name).exists()]
            self.pip(f".venv/bin/python -m pip install {' '.join(self._pins[name] for name in seeds)}")
        if len(steps) < 2:
            link_tree(self.venv, saved)
            self._saved.add(steps)

    def build(self):
        for name in ("build", "install", "log"):
            shutil.rmtree(self.workspace / name, ignore_errors=True)
        self.run(self._build)

    def run_sourced(self, command):
        """Run a command in the shell that the README leaves."""
        return self.run(f"{self._source}\n{command}")

    def _copy_source(self):
        source = self.workspace / "src/jsk_dl_perception"
        for name in SOURCES:
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in SOURCE_FILES:
            shutil.copy(ROOT / name, source)

    def _make_system(self, python, requirements):
        """Make a Python installation of its own, with the given one's standard library and apt's packages."""
        wanted = requirements.read_text()
        self._pins = {line.partition("==")[0]: line for line in wanted.splitlines()}
        stamp = self._system / "stamp"
        if stamp.exists() and stamp.read_text() == wanted:
            return
        shutil.rmtree(self._system, ignore_errors=True)
        library = Path(self.run(f"{python} -c 'import os; print(os.__file__)'").strip()).parent
        site_packages = self._system / "lib" / library.name / "site-packages"
        site_packages.mkdir(parents=True)
        for entry in library.iterdir():
            if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
                (site_packages.parent / entry.name).symlink_to(entry)
        (self._system / "bin").mkdir()
        shutil.copy(python, self._system / "bin/python3")
        self.run(f"python3 -m ensurepip && python3 -m pip install -r {requirements}")
        self._store.complete(site_packages)

        # apt's OpenCV is unknown to pip, and its Matplotlib does not declare that it needs NumPy 1.
        shutil.rmtree(next(site_packages.glob("opencv*.dist-info")))
        for metadata in [*site_packages.glob("matplotlib-*/METADATA"), *site_packages.glob("contourpy-*/METADATA")]:
            metadata.write_text(re.sub(r"Requires-Dist: numpy.*", "Requires-Dist: numpy", metadata.read_text()))
        for name in CV_BRIDGE:
            shutil.copytree(DEBIAN_PACKAGES / name, site_packages / name)
        # Its name says Python 3.11, but it loads in 3.10 and 3.12 too.
        (binary,) = site_packages.glob("cv_bridge/boost/*.so")
        binary.rename(binary.with_name("cv_bridge_boost.so"))
        stamp.write_text(wanted)
