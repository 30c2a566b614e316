"""What is known about a machine. It is plain data, so that any machine can be written down and judged."""

import re
from dataclasses import dataclass, field
from typing import Any

STAGES = ("python", "ros", "cpu", "driver", "device", "cuda", "cudnn", "kernel", "fp32", "fp16", "model", "cv_bridge")
# New values for some of the facts.
Update = dict[str, Any]


@dataclass(frozen=True)
class Facts:
    """Versions are text, such as `12.4`. What is absent or has not been looked at is empty."""

    # What is asked about.
    device: str = "cuda:0"
    model: str = ""

    python: str = ""
    executable: str = "python3"
    architecture: str = ""
    # The pip packages that matter here, with their versions.
    packages: dict[str, str] = field(default_factory=dict)
    ros: str = ""
    has_cv_bridge: bool = False
    # The module that the `cpu` stage imported last.
    importing: str = ""
    container: bool = False
    # On a Jetson: its name, and the release of Jetson Linux.
    board: str = ""
    l4t: str = ""
    # Whether an NVIDIA GPU is on the bus; None where the bus cannot be seen.
    nvidia_hardware: bool | None = None
    # The GPU's device files, with whether this user may open each.
    device_files: dict[str, bool] = field(default_factory=dict)
    visible_devices: str | None = None
    library_path: list[str] = field(default_factory=list)

    # The kernel module's version; the newest CUDA that libcuda supports; and the name of the error that it gave.
    driver: str = ""
    driver_cuda: str = ""
    driver_error: str = ""
    gpu_count: int = 0
    gpu: str = ""
    capability: str = ""
    free_mib: int | None = None
    total_mib: int = 0

    # The path and version of each copy that gets loaded, the one in use first.
    runtimes: dict[str, str] = field(default_factory=dict)
    nvrtc: dict[str, str] = field(default_factory=dict)
    cudnn: dict[str, str] = field(default_factory=dict)
    # The CUDA that the cuDNN in use was built for.
    cudnn_cuda: str = ""
    # Every NVIDIA library that was seen in a process of the check.
    libraries: list[str] = field(default_factory=list)

    # The rung on which the model ran, how it failed on each above that, and the one that it is being tried on.
    model_rung: str = ""
    model_failures: dict[str, str] = field(default_factory=dict)
    model_trying: str = ""
    bad_model: bool = False

    # The stages that ran to their end, and what stopped the others.
    passed: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def index(self) -> int:
        """The number of the GPU that is asked about."""
        return int(self.device.partition(":")[2] or 0)

    @property
    def cupy(self) -> list[str]:
        """The names of the installed CuPy packages."""
        return sorted(name for name in self.packages if re.fullmatch(r"cupy(-(cuda|rocm).*)?", name))

    @property
    def cupy_cuda(self) -> int | None:
        """The CUDA major version that the one CuPy wheel was built for."""
        match = re.fullmatch(r"cupy-cuda(\d+)[\dx]", self.cupy[0]) if len(self.cupy) == 1 else None
        return int(match[1]) if match else None

    @property
    def jetpack(self) -> int | None:
        """JetPack's major version, on a Jetson."""
        if not self.l4t:
            return None
        return next(jetpack for first, jetpack in ((38, 7), (36, 6), (34, 5), (0, 4)) if version(self.l4t)[0] >= first)

    def trials_downward(self) -> tuple[str, ...]:
        """The stages that prove the GPU's rungs, best first. FP16 is worth having only with tensor cores."""
        return ("fp16", "fp32", "kernel")[version(self.capability) < (7, 0) :]

    def reaches(self, stage: str) -> bool:
        """Whether the earlier stages have left this one anything to look at."""
        if stage in ("python", "cpu", "cv_bridge"):
            return True
        if stage == "ros":
            return bool(self.ros)
        if stage == "model":
            return bool(self.model) and "cpu" in self.passed
        if self.device == "cpu":
            return False
        if stage in ("driver", "device"):
            return stage == "driver" or bool(self.driver_cuda)
        if stage in ("cuda", "cudnn"):
            return bool(self.gpu)
        needed = {"cpu", "cuda"} if stage == "kernel" else {"cpu", "cuda", "cudnn"}
        return needed <= set(self.passed)


def version(text: str) -> tuple[int, ...]:
    """A version that can be compared."""
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def in_use(copies: dict[str, str]) -> str:
    """The version of a library's first copy, or nothing."""
    return next(iter(copies.values()), "")
