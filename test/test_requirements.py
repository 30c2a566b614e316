"""What setup.py asks of pip in each environment. scripts/test-install has pip itself act on it."""

import re
import runpy
import site

import pytest
import setuptools
from packaging.requirements import Requirement

from jsk_dl_perception.doctor.remedies import EXTRAS
from support.machine import ROOT
from support.robot import readme_commands

HUMBLE = {"numpy": "1.21.5", "scipy": "1.8.0"}
TORCH_FOR_CUDA_13 = {"torch": "2.14.1", "nvidia_cudnn_cu13": "9.24.0"}


@pytest.fixture
def requirements(tmp_path, monkeypatch):
    """A function that gives the requirements of the base and of each extra, where these packages are installed."""

    def read(**installed):
        for name, version in installed.items():
            (tmp_path / f"{name}-{version}.dist-info").mkdir()
            (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        metadata = {}
        monkeypatch.setattr(setuptools, "setup", metadata.update)
        monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
        runpy.run_path(str(ROOT / "setup.py"))
        return {"base": metadata["install_requires"], **metadata["extras_require"]}

    return read


def allows(lines, release, python="3.10"):
    name, version = release.split()
    applying = [each for each in map(Requirement, lines) if each.name == name]
    return all(
        version in each.specifier
        for each in applying
        if not each.marker or each.marker.evaluate({"python_version": python})
    )


@pytest.mark.parametrize(
    ("installed", "extra", "refused", "allowed"),
    [
        ({}, "cuda12", "cupy-cuda12x 14.3.0", "cupy-cuda12x 14.2.0"),
        ({}, "cuda13", "cupy-cuda13x 14.3.0", "cupy-cuda13x 14.2.0"),
        ({}, "jetson", "cupy-cuda12x 14.1.1", "cupy-cuda12x 14.2.0"),
        ({}, "cpu", "numpy 2.0.0", "numpy 1.24.4"),
        (HUMBLE, "base", "opencv-python-headless 4.12.0.88", "opencv-python-headless 4.11.0.86"),
        (HUMBLE, "train", "matplotlib 3.6.3", "matplotlib 3.10.0"),
        (HUMBLE, "train", "packaging 21.3", "packaging 25.0"),
        (HUMBLE, "train", "setuptools 80.0.0", "setuptools 79.0.1"),
        ({"cupy_cuda12x": "14.2.0"}, "train", "torch 2.11.0", "torch 2.10.0"),
        (TORCH_FOR_CUDA_13, "cuda12", "torch 2.14.1", "torch 2.10.0"),
        ({}, "cuda12", "cuda-toolkit 13.0.3", "cuda-toolkit 12.9.1"),
    ],
)
def test_a_release_that_would_break_the_robot_is_refused(requirements, installed, extra, refused, allowed):
    lines = requirements(**installed)[extra]
    assert not allows(lines, refused)
    assert allows(lines, allowed)


def test_without_ros_or_cupy_the_newest_releases_are_allowed(requirements):
    found = requirements(numpy="2.5.0", scipy="1.18.0")
    for release in ("numpy 2.5.0", "opencv-python-headless 5.0.0.93", "torch 2.14.1"):
        assert allows(found["base"] + found["train"], release, python="3.12")


def test_apts_scipy_is_kept_or_replaced_together_with_numpy(requirements):
    assert "scipy" not in requirements()["base"]
    assert "scipy" in requirements(**HUMBLE)["base"]


def test_the_doctors_remedies_install_the_extras(requirements):
    found = requirements()
    assert {name: [line for line in found[name] if line != "cuda-toolkit<13"] for name in EXTRAS} == EXTRAS


def test_the_readme_does_not_put_the_environment_in_front_of_other_nodes():
    _, install, build, source = readme_commands()
    assert install.startswith(".venv/bin/pip install") and build.startswith(".venv/bin/python -m colcon build")
    assert not re.search("activate|PATH", "".join(readme_commands()))
    assert source == ". install/setup.bash"
