"""Judge a machine's facts: how each stage went, and which back end detectors will use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from jsk_dl_perception.doctor import library_rules, machine_rules
from jsk_dl_perception.doctor.facts import STAGE_BACKENDS, STAGES, Facts
from jsk_dl_perception.doctor.gather import gather_facts
from jsk_dl_perception.doctor.remedies import Problem
from jsk_dl_perception.engines.backends import CPU, device_type

_RULES: dict[str, Callable[[Facts], Problem | None]] = {
    "python": machine_rules.check_python,
    "ros": machine_rules.check_ros,
    "cpu": machine_rules.check_cpu,
    "driver": machine_rules.check_driver,
    "device": machine_rules.check_device,
    "cuda": library_rules.check_cuda,
    "cudnn": library_rules.check_cudnn,
    "kernel": library_rules.check_kernel,
    "fp32": library_rules.check_fp32,
    "fp16": library_rules.check_fp16,
    "model": library_rules.check_model,
    "cv_bridge": machine_rules.check_cv_bridge,
}
# The stages that describe the GPU and its libraries, and run nothing on it.
_GPU_STAGES = ("driver", "device", "cuda", "cudnn")
# The self-tests are left out: the worker has run them, and has said how they went.
_EXPLAINING_STAGES = {"cpu": ("python", "cpu"), "cuda": _GPU_STAGES}
# These break the build or training, and no detector.
_HARMLESS_CAUSES = ("colcon_broken", "matplotlib_too_old")
_SEE_DOCTOR = "`jsk-dl doctor` gives the full check"


@dataclass(frozen=True)
class Finding:
    """How one stage went. A `warning` is a problem in spite of which detectors work."""

    stage: str
    status: Literal["ok", "warning", "failed", "skipped"]
    found: str
    problem: Problem | None = None


@dataclass(frozen=True)
class Diagnosis:
    """The judgement of a machine."""

    findings: list[Finding]
    #: The name of the back end that a detector with the default settings would use; None if it cannot run at all.
    backend: str | None

    @property
    def failures(self) -> list[Finding]:
        """The stages that failed, in order. The first has the remedy."""
        return [finding for finding in self.findings if finding.status == "failed"]


def judge(facts: Facts) -> Diagnosis:
    """Return the diagnosis of a machine. It looks at nothing but the facts."""
    return Diagnosis([_judge_stage(stage, facts) for stage in STAGES], _best_backend(facts))


def explain_failure(device: str) -> str:
    """Look at the machine, and return a few sentences on what keeps the device from working, with the remedy."""
    try:
        failures = judge(gather_facts(device, stages=_EXPLAINING_STAGES[device_type(device)])).failures
    # A machine that cannot start the check must still get its fallback.
    except OSError:
        return _SEE_DOCTOR
    problem = failures[0].problem if failures else None
    if problem is None:
        return _SEE_DOCTOR
    found = "; ".join(dict.fromkeys(failure.found for failure in failures))
    return f"Cause ({failures[0].stage}): {found}. Needed: {problem.needed}. Remedy: {problem.remedy} ({_SEE_DOCTOR})"


def _judge_stage(stage: str, facts: Facts) -> Finding:
    problem = _RULES[stage](facts) if facts.can_run(stage) else None
    if problem:
        # What has been seen to work outweighs any table of versions.
        gpu_works = set(STAGE_BACKENDS) <= set(facts.passed)
        harmless = stage == "cv_bridge" or problem.cause in _HARMLESS_CAUSES or (gpu_works and stage in _GPU_STAGES)
        return Finding(stage, "warning" if harmless else "failed", problem.found, problem)
    found_nothing = (stage == "device" and not facts.gpu) or (stage == "cv_bridge" and not facts.has_cv_bridge)
    if stage not in facts.passed or found_nothing:
        return Finding(stage, "skipped", _why_skipped(stage, facts))
    return Finding(stage, "ok", _describe_success(stage, facts))


def _best_backend(facts: Facts) -> str | None:
    if not facts.can_load_models:
        return None
    if facts.model:
        return facts.model_rung or None
    return next(iter(facts.working_gpu_backends()), CPU.name if "cpu" in facts.passed else None)


def _describe_success(stage: str, facts: Facts) -> str:
    def packages(*prefixes: str) -> list[str]:
        return [f"{name} {version}" for name, version in facts.packages.items() if name.startswith(prefixes)]

    def versions(name: str, copies: Mapping[str, str]) -> list[str]:
        return [f"{name} {version}" for version in dict.fromkeys(copies.values())]

    jetpack = f"JetPack {facts.jetpack} (L4T {facts.l4t})" if facts.jetpack else ""
    memory = f"{facts.free_mib} of {facts.total_mib} MiB free"
    parts = {
        "python": [f"Python {facts.python} on {facts.architecture} at {facts.executable}", *packages("numpy")],
        "ros": [f"ROS 2 {facts.ros}"],
        "cpu": [*packages("onnx", "opencv"), facts.offline_cores],
        "driver": [jetpack, facts.driver, f"for CUDA up to {facts.driver_cuda}"],
        "device": [facts.gpu, f"compute capability {facts.capability}", memory],
        "cuda": [*packages("cupy"), *versions("runtime", facts.runtimes), *versions("NVRTC", facts.nvrtc)],
        "cudnn": [*versions("cuDNN", facts.cudnn), *packages("nvidia-cudnn-frontend")],
        "kernel": ["a convolution compiled for this GPU agrees with the CPU"],
        "fp32": ["an FP32 convolution on cuDNN agrees with the CPU"],
        "fp16": ["an FP16 convolution on cuDNN agrees with the CPU"],
        "model": [f"{facts.model} runs on {facts.model_rung}" if facts.model_rung else f"{facts.model} can be read"],
        "cv_bridge": ["it converts a pixel correctly"],
    }
    return ", ".join(filter(None, parts[stage]))


def _why_skipped(stage: str, facts: Facts) -> str:
    if stage == "ros":
        return "no ROS 2 is sourced"
    if stage == "cv_bridge":
        return "it is not installed, and the built-in encodings do not need it"
    if stage == "model":
        return "an earlier stage failed" if facts.model else "no model was given"
    return "an earlier stage failed" if facts.wants_gpu else "device is cpu"
