"""Each extra, and each pair in both orders, over Humble's and Jazzy's packages. scripts/test-install sets it up."""

import os
from collections import defaultdict
from functools import cache
from itertools import permutations
from pathlib import Path

import pytest

from support.robot import Robot

pytestmark = [
    pytest.mark.skipif("JSK_DL_TEST_INSTALL" not in os.environ, reason="run scripts/test-install"),
    pytest.mark.timeout(3600),
]

CUDA = ("cuda12", "cuda13", "jetson")
# A machine takes one of these, so they make no pair with each other.
HARDWARE = ("cpu", *CUDA)
EXTRAS = (*HARDWARE, "eval", "cluster", "train", "text", "demo")
PAIRS = [pair for pair in permutations(EXTRAS, 2) if not set(pair) <= set(HARDWARE)]
# Those with PyTorch are the likeliest to fail, so they come first.
STEPS = [*sorted([*EXTRAS, *map("+".join, PAIRS)], key=lambda steps: "train" not in steps), "", "cuda12,train"]
USE_PACKAGES = Path(__file__).with_name("use_packages.py")
SYSTEM_NUMPY = {"humble": "1.21.5", "jazzy": "1.26.4"}
# Debian's cv_bridge needs NumPy 1.23 or later. So on Humble it runs only inside the environments that keep NumPy 1.
SYSTEM_BINARIES = {"humble": "opencv matplotlib", "jazzy": "opencv matplotlib cv_bridge"}

robot_with = cache(Robot)
passed_checks = defaultdict(set)


@pytest.fixture(params=[pytest.param(distro, marks=pytest.mark.xdist_group(distro)) for distro in SYSTEM_NUMPY])
def distro(request):
    return request.param


def check(distro, extras):
    """Check the environment as it is. Several orders end in the same packages, on which no check is repeated."""
    robot = robot_with(distro)
    packages = frozenset(info.name for info in robot.site_packages.glob("*.dist-info"))
    passed = passed_checks[distro, packages]
    numpy = next((name for name in packages if name.startswith("numpy-")), f"numpy-{SYSTEM_NUMPY[distro]}")
    with_cupy = {*extras} & {*CUDA}
    # scikit-image replaces Humble's SciPy, and then only the `cpu` extra holds NumPy back.
    replaces_scipy = distro == "humble" and extras[:1] == ["demo"] and "cpu" not in extras
    keeps_numpy_1 = not (with_cupy or replaces_scipy)
    assert numpy.startswith("numpy-1." if keeps_numpy_1 else "numpy-2.")

    # CuPy has a process of its own, as in the worker.
    for uses in ({"base", *extras} - with_cupy, {"cv_bridge"} if keeps_numpy_1 else with_cupy):
        if uses - passed:
            robot.run(f".venv/bin/python {USE_PACKAGES} {' '.join(sorted(uses - passed))}")
            passed |= uses
    if "build" in passed:
        return
    robot.run(".venv/bin/pip check")
    robot.build()
    printed = robot.run_sourced(
        "install/jsk_dl_perception/lib/jsk_dl_perception/jsk-dl models\n"
        # As one of the user's other nodes.
        f"python3 {USE_PACKAGES} {SYSTEM_BINARIES[distro]}"
    )
    assert "yolox-nano" in printed
    assert printed.split()[-1] == SYSTEM_NUMPY[distro]
    passed.add("build")


@pytest.mark.parametrize("steps", STEPS)
def test_the_readme_works_with(distro, steps):
    """`a+b` is one install after another, and `a,b` both in one command."""
    robot_with(distro).install(*steps.split("+"))
    check(distro, steps.replace("+", " ").replace(",", " ").split())
