"""What a problem is made of, and the commands that repair a machine. They are only ever shown, never run."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from jsk_dl_perception.doctor.facts import Facts, version

_FRONTEND = "nvidia-cudnn-frontend>=1.19,<1.27"
# The extras of setup.py, spelt out: the package is not on PyPI, and pip would not upgrade what an extra already has.
EXTRAS = {
    "cuda12": [
        "cupy-cuda12x>=14,<15",
        "nvidia-cuda-nvrtc-cu12",
        "nvidia-cuda-runtime-cu12",
        "nvidia-cudnn-cu12>=9,<10",
        _FRONTEND,
    ],
    "cuda13": [
        "cupy-cuda13x>=14,<15",
        "nvidia-cuda-nvrtc>=13,<14",
        "nvidia-cuda-runtime>=13,<14",
        "nvidia-cudnn-cu13>=9,<10",
        _FRONTEND,
    ],
    "jetson": ["cupy-cuda12x>=14,<15", _FRONTEND],
}
# CUDA 13, and cuDNN from 9.11 on, have dropped the GPUs before this.
TURING = (7, 5)
USE_CPU = "set device to cpu"


@dataclass(frozen=True)
class Problem:
    """`cause` is a name for programs. The rest are for people."""

    cause: str
    found: str
    needed: str
    remedy: str


def pip(facts: Facts, remove: Iterable[str] = (), install: Iterable[str] = (), *flags: str) -> str:
    """The command that changes the packages of the interpreter that was checked."""
    start = [facts.executable, "-m", "pip"]
    steps = [(["uninstall", "-y"], list(remove)), (["install", "--upgrade", *flags], list(install))]
    return " && ".join(shlex.join([*start, *verb, *names]) for verb, names in steps if names)


def best_extra(facts: Facts) -> str:
    """The extra that suits the GPU and its driver. A CUDA 12 that suits them is not given up for 13."""
    if facts.jetpack:
        return "jetson" if facts.jetpack <= 6 else "cuda13"
    can_13 = version(facts.driver_cuda) >= (13,) and (not facts.capability or version(facts.capability) >= TURING)
    return "cuda13" if can_13 and (facts.cupy_cuda != 12 or version(facts.capability)[:1] == (11,)) else "cuda12"


def right_packages(facts: Facts) -> str:
    """Replace whatever CUDA packages there are by the set that suits the machine."""
    extra = best_extra(facts)
    wanted = EXTRAS[extra]
    if facts.capability and version(facts.capability) < TURING:
        wanted = [requirement.replace("cudnn-cu12>=9,<10", "cudnn-cu12>=9,<9.11") for requirement in wanted]
    names = {requirement.partition(">")[0] for requirement in wanted}
    cudnn = [name for name in facts.packages if name.startswith("nvidia-cudnn-cu")]
    remove = [name for name in facts.packages if name.startswith(("cupy", "nvidia-")) and name not in names]
    # These share their files with their namesakes, so removing one breaks the other.
    for family in (facts.cupy, cudnn):
        remove += family if set(family) & set(remove) else []
    command = pip(facts, sorted(set(remove)), wanted)
    if extra == "jetson":
        return f"use JetPack's own CUDA and cuDNN: sudo apt install nvidia-jetpack && {command}"
    return f"install the {extra} extra's packages: {command}"


def newer_driver(facts: Facts) -> str:
    """Install a driver that suits the GPU."""
    if facts.jetpack or facts.board:
        return "reinstall JetPack's own driver: sudo apt install --reinstall nvidia-l4t-cuda"
    where = " on the host" if facts.container else ""
    return f"install a current NVIDIA driver{where} (on Ubuntu: sudo ubuntu-drivers install), and reboot"
