"""What is known about a machine. It is plain data, so that any machine can be written down and judged."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from jsk_dl_perception.doctor.error_kinds import ErrorKind
from jsk_dl_perception.engines.backends import CPU, TENSOR_CORES, backend_named, device_index

#: The steps of the check, in the order in which they run.
STAGES = ("python", "ros", "cpu", "driver", "device", "cuda", "cudnn", "kernel", "fp32", "fp16", "model", "cv_bridge")
#: The back end that each of these stages tests, best first.
STAGE_BACKENDS = {
    "fp16": backend_named("cudnn-fp16"),
    "fp32": backend_named("cudnn-fp32"),
    "kernel": backend_named("cuda-fp32"),
}
# The first release of Jetson Linux in each JetPack, newest first.
_JETPACK_OF_L4T = {38: 7, 36: 6, 34: 5, 0: 4}


@dataclass(frozen=True)
class Facts:
    """What the stages have found. The fields' names are the keys of `facts` in the doctor's JSON.

    Versions are text, such as `12.4`. What is absent or has not been looked at is empty.
    """

    # What is asked about.
    device: str = "cuda:0"
    model: str = ""

    python: str = ""
    executable: str = "python3"
    architecture: str = ""
    #: The pip packages that matter here, with their versions.
    packages: dict[str, str] = field(default_factory=dict)
    ros: str = ""
    has_cv_bridge: bool = False
    #: The module that the `cpu` stage imported last.
    importing: str = ""
    container: bool = False
    #: On a Jetson: its name, and the release of Jetson Linux.
    board: str = ""
    l4t: str = ""
    #: A Jetson's power mode, as nvpmodel names it.
    power_mode: str = ""
    #: The kernel's lists of the processor's cores, such as `0-7`.
    present_cores: str = ""
    online_cores: str = ""
    #: Whether an NVIDIA GPU is on the bus; None where the bus cannot be seen.
    nvidia_hardware: bool | None = None
    #: The GPU's device files, with whether this user may open each.
    device_files: dict[str, bool] = field(default_factory=dict)
    visible_devices: str | None = None
    library_path: list[str] = field(default_factory=list)

    #: The kernel module's version.
    driver: str = ""
    #: The newest CUDA that libcuda supports.
    driver_cuda: str = ""
    #: The name of the status with which libcuda refused to start.
    driver_error: str = ""
    gpu_count: int = 0
    gpu: str = ""
    capability: str = ""
    free_mib: int | None = None
    total_mib: int = 0

    #: The path and version of each copy that gets loaded, the one in use first.
    runtimes: dict[str, str] = field(default_factory=dict)
    nvrtc: dict[str, str] = field(default_factory=dict)
    cudnn: dict[str, str] = field(default_factory=dict)
    #: Whether CuPy can find CUDA's headers; None where that has not been looked at.
    has_cuda_headers: bool | None = None
    #: The CUDA that the cuDNN in use was built for.
    cudnn_cuda: str = ""
    #: Every NVIDIA library that was seen in a process of the check.
    libraries: list[str] = field(default_factory=list)

    #: The back end on which the model ran, how it failed on each above that, and the one that it is being tried on.
    model_rung: str = ""
    model_failures: dict[str, str] = field(default_factory=dict)
    model_trying: str = ""
    bad_model: bool = False

    #: The stages that ran to their end, and what stopped the others.
    passed: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    # These two say for the rules what `errors` says for people. They are not in the doctor's JSON.
    error_kinds: dict[str, ErrorKind] = field(default_factory=dict)
    missing_ros_module: str = ""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Facts":
        """Return the facts that `asdict` has turned into JSON."""
        kinds = {stage: ErrorKind(kind) for stage, kind in fields["error_kinds"].items()}
        return replace(cls(**fields), error_kinds=kinds)

    def to_json(self) -> dict[str, Any]:
        """Return the facts as the doctor's JSON shows them."""
        fields = asdict(self)
        del fields["error_kinds"], fields["missing_ros_module"]
        return fields

    def with_error(self, stage: str, message: str, kind: ErrorKind | None) -> "Facts":
        """Return the facts with the error that has stopped a stage."""
        kinds = {**self.error_kinds, stage: kind} if kind else self.error_kinds
        return replace(self, errors={**self.errors, stage: message}, error_kinds=kinds)

    @property
    def index(self) -> int:
        """The number of the GPU that is asked about."""
        return device_index(self.device)

    @property
    def wants_gpu(self) -> bool:
        """Whether a GPU is asked about."""
        return self.device != CPU.engine.device_type

    @property
    def cupy(self) -> list[str]:
        """The names of the installed CuPy packages."""
        return sorted(name for name in self.packages if re.fullmatch(r"cupy(-(cuda|rocm).*)?", name))

    @property
    def cupy_cuda(self) -> int | None:
        """The CUDA major version that CuPy was built for, if there is just one wheel."""
        match = re.fullmatch(r"cupy-cuda(\d+)[\dx]", self.cupy[0]) if len(self.cupy) == 1 else None
        return int(match[1]) if match else None

    @property
    def jetpack(self) -> int | None:
        """JetPack's major version, on a Jetson."""
        if not self.l4t:
            return None
        release = parse_version(self.l4t)[0]
        return next(jetpack for first_release, jetpack in _JETPACK_OF_L4T.items() if release >= first_release)

    @property
    def is_jetson(self) -> bool:
        """Whether anything shows a Jetson. A container sees only some of the signs."""
        return bool(self.board or self.l4t or self.power_mode)

    @property
    def offline_cores(self) -> str:
        """Words on the cores that are switched off, or nothing if all are on."""
        if not self.online_cores or self.online_cores == self.present_cores:
            return ""
        words = f"only cores {self.online_cores} of {self.present_cores} are online"
        if self.is_jetson:
            return f"{words} in {f'power mode {self.power_mode}' if self.power_mode else 'this power mode'} (nvpmodel)"
        return words

    @property
    def can_load_models(self) -> bool:
        """Whether the libraries work that every engine needs. ONNX Runtime, imported last, is not among them."""
        return "cpu" in self.passed or self.importing == "onnxruntime"

    def working_gpu_backends(self) -> list[str]:
        """Return the names of the GPU's back ends that have passed their stage and are worth using, best first."""
        has_tensor_cores = parse_version(self.capability) >= TENSOR_CORES
        return [
            backend.name
            for stage, backend in STAGE_BACKENDS.items()
            if stage in self.passed and (has_tensor_cores or backend.precision != "fp16")
        ]

    def can_run(self, stage: str) -> bool:
        """Return whether the earlier stages have left this one anything to look at."""
        if stage in ("python", "cpu", "cv_bridge"):
            return True
        if stage == "ros":
            return bool(self.ros)
        if stage == "model":
            return bool(self.model) and self.can_load_models
        if not self.wants_gpu:
            return False
        if stage == "driver":
            return True
        if stage == "device":
            return bool(self.driver_cuda)
        if stage in ("cuda", "cudnn"):
            return bool(self.gpu)
        needed = {"cuda", "cudnn"} if STAGE_BACKENDS[stage].use_cudnn else {"cuda"}
        return self.can_load_models and needed <= set(self.passed)


class FactRecorder:
    """Collects a stage's facts, and passes them on at each change, since the next call of a library may crash."""

    def __init__(self, facts: Facts, on_change: Callable[[Facts], None]) -> None:
        self.facts = facts
        self._on_change = on_change

    def record(self, **values: Any) -> None:
        """Set some fields of the facts."""
        self.record_all(replace(self.facts, **values))

    def record_all(self, facts: Facts) -> None:
        """Replace the facts."""
        self.facts = facts
        self._on_change(facts)


def parse_version(text: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, which can be compared."""
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def version_in_use(copies: Mapping[str, str]) -> str:
    """Return the version of a library's first copy, or nothing."""
    return next(iter(copies.values()), "")
