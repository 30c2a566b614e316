"""Word the remedy: what a problem is made of, and the commands that repair a machine. They are shown, never run."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from jsk_dl_perception.doctor.facts import Facts, parse_version

_FRONTEND = "nvidia-cudnn-frontend>=1.19,<1.27"
#: The extras of setup.py, spelt out: the package is not on PyPI, and pip would not upgrade what an extra already has.
EXTRAS = {
    "cuda12": [
        "cupy-cuda12x>=14.2,<14.3",
        "nvidia-cuda-nvrtc-cu12",
        "nvidia-cuda-runtime-cu12",
        "nvidia-cudnn-cu12>=9,<10",
        _FRONTEND,
    ],
    "cuda13": [
        "cupy-cuda13x>=14.2,<14.3",
        "nvidia-cuda-nvrtc>=13,<14",
        "nvidia-cuda-runtime>=13,<14",
        "nvidia-cudnn-cu13>=9,<10",
        _FRONTEND,
    ],
    "jetson": ["cupy-cuda12x>=14.2,<14.3", _FRONTEND],
}
#: CUDA 13, and cuDNN from 9.11 on, have dropped the GPUs before this.
TURING = (7, 5)
USE_CPU = "set device to cpu"


@dataclass(frozen=True)
class Problem:
    """What is wrong with a machine, and how to repair it. The fields' names are keys of the doctor's JSON."""

    #: A name for programs. The other fields are for people.
    cause: str
    found: str
    needed: str
    remedy: str


def pip_command(facts: Facts, remove: Sequence[str] = (), install: Sequence[str] = (), reinstall: bool = False) -> str:
    """Return the shell command that removes and then installs packages of the interpreter that was checked."""
    start = [facts.executable, "-m", "pip"]
    steps = []
    if remove:
        steps.append([*start, "uninstall", "-y", *remove])
    if install:
        flags = ["--upgrade", "--force-reinstall"] if reinstall else ["--upgrade"]
        steps.append([*start, "install", *flags, *install])
    return " && ".join(map(shlex.join, steps))


def best_extra(facts: Facts) -> str:
    """Return the extra that suits the GPU and its driver. A CUDA 12 that suits them is not given up for 13."""
    if facts.jetpack:
        return "jetson" if facts.jetpack <= 6 else "cuda13"
    can_run_13 = parse_version(facts.driver_cuda) >= (13,) and not _is_before_turing(facts)
    # No CUDA 12 knows the GPUs of compute capability 11.
    can_keep_12 = facts.cupy_cuda == 12 and parse_version(facts.capability)[:1] != (11,)
    return "cuda13" if can_run_13 and not can_keep_12 else "cuda12"


def install_cuda_packages(facts: Facts) -> str:
    """Return the remedy that replaces whatever CUDA packages there are by the set that suits the machine."""
    extra = best_extra(facts)
    requirements = EXTRAS[extra]
    if _is_before_turing(facts):
        requirements = [each.replace("cudnn-cu12>=9,<10", "cudnn-cu12>=9,<9.11") for each in requirements]
    wanted = {requirement.partition(">")[0] for requirement in requirements}
    remove = {name for name in facts.packages if name.startswith(("cupy", "nvidia-")) and name not in wanted}
    # The variants of these share their files, so removing one breaks the others.
    cudnn = [name for name in facts.packages if name.startswith("nvidia-cudnn-cu")]
    for variants in (facts.cupy, cudnn):
        if not remove.isdisjoint(variants):
            remove.update(variants)
    command = pip_command(facts, remove=sorted(remove), install=[*requirements, *_matching_torch(facts, extra)])
    if extra == "jetson":
        return f"use JetPack's own CUDA and cuDNN: sudo apt install nvidia-jetpack && {command}"
    return f"install the {extra} extra's packages: {command}"


def _matching_torch(facts: Facts, extra: str) -> list[str]:
    """Return the requirement for a PyTorch that shares the extra's CUDA, if PyPI's PyTorch has brought one along."""
    version = facts.packages.get("torch")
    # A build from elsewhere has a suffix, such as `+cpu`, or uses the system's cuDNN.
    if not version or "+" in version or not any(name.startswith("nvidia-cudnn-cu") for name in facts.packages):
        return []
    return ["torch>=2.11" if extra == "cuda13" else "torch<2.11"]


def install_driver(facts: Facts) -> str:
    """Return the remedy that installs a driver that suits the GPU."""
    if facts.jetpack or facts.board:
        return "reinstall JetPack's own driver: sudo apt install --reinstall nvidia-l4t-cuda"
    where = " on the host" if facts.container else ""
    return f"install a current NVIDIA driver{where} (on Ubuntu: sudo ubuntu-drivers install), and reboot"


def _is_before_turing(facts: Facts) -> bool:
    return bool(facts.capability) and parse_version(facts.capability) < TURING
