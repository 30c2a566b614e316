"""The judgement of a machine's facts. It looks at nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jsk_dl_perception.doctor import library_rules, machine_rules
from jsk_dl_perception.doctor.facts import STAGES, Facts
from jsk_dl_perception.doctor.remedies import USE_CPU, Problem

_RUNGS = {"fp16": "cudnn-fp16", "fp32": "cudnn-fp32", "kernel": "cuda-fp32"}


@dataclass(frozen=True)
class Finding:
    """How one stage went. A `warning` is a problem in spite of which detectors work."""

    stage: str
    status: Literal["ok", "warning", "failed", "skipped"]
    found: str
    problem: Problem | None = None


@dataclass(frozen=True)
class Verdict:
    """`rung` is what a detector with the default settings would use, or None if it cannot run at all."""

    findings: list[Finding]
    rung: str | None

    @property
    def failures(self) -> list[Finding]:
        """The stages that failed, in order. The first has the remedy."""
        return [finding for finding in self.findings if finding.status == "failed"]


def _model(facts: Facts) -> Problem | None:
    error = facts.errors.get("model")
    if facts.bad_model:
        return Problem("bad_model", error or "", "a model that the package can read", "correct the model or its path")
    if error and not facts.model_rung:
        return Problem("model_failed", error, "a model that runs on the CPU", "fetch or export the model again")
    if not (error or facts.model_failures):
        return None
    found = error or "; ".join(f"on {rung}, {why}" for rung, why in facts.model_failures.items())
    remedy = {"cudnn-fp32": "set precision to fp32", "cuda-fp32": "set use_cudnn to false and precision to fp32"}
    if "lack of memory" in found:
        return Problem("model_too_large", found, "room on the GPU", "use a smaller model, or free the GPU's memory")
    needed = "the CPU's result on the GPU"
    return Problem("model_fails_on_gpu", found, needed, remedy.get(facts.model_rung, USE_CPU))


_RULES: dict[str, Callable[[Facts], Problem | None]] = {
    "python": machine_rules.python,
    "ros": machine_rules.ros,
    "cpu": machine_rules.cpu,
    "driver": machine_rules.driver,
    "device": machine_rules.device,
    "cuda": library_rules.cuda,
    "cudnn": library_rules.cudnn,
    "kernel": library_rules.kernel,
    "fp32": library_rules.fp32,
    "fp16": library_rules.fp16,
    "model": _model,
    "cv_bridge": machine_rules.cv_bridge,
}


def judge(facts: Facts) -> Verdict:
    """Each stage's finding, and the rung."""
    # What has been seen to work outweighs any table of versions.
    proven = set(_RUNGS) <= set(facts.passed)
    findings = []
    for stage in STAGES:
        problem = _RULES[stage](facts) if facts.reaches(stage) else None
        if problem:
            harmless = stage == "cv_bridge" or (proven and stage in ("driver", "device", "cuda", "cudnn"))
            findings.append(Finding(stage, "warning" if harmless else "failed", problem.found, problem))
        elif stage in facts.passed and {"device": facts.gpu, "cv_bridge": facts.has_cv_bridge}.get(stage, True):
            findings.append(Finding(stage, "ok", _describe(stage, facts)))
        else:
            findings.append(Finding(stage, "skipped", _why_skipped(stage, facts)))
    return Verdict(findings, _rung(facts))


def _rung(facts: Facts) -> str | None:
    if "cpu" not in facts.passed:
        return None
    if facts.model:
        return facts.model_rung or None
    return next((_RUNGS[stage] for stage in facts.trials_downward() if stage in facts.passed), "cpu")


def _describe(stage: str, facts: Facts) -> str:
    def packages(*starts: str) -> list[str]:
        return [f"{name} {found}" for name, found in facts.packages.items() if name.startswith(starts)]

    def copies(name: str, paths: dict[str, str]) -> list[str]:
        return [f"{name} {found}" for found in dict.fromkeys(paths.values())]

    jetson = [f"JetPack {facts.jetpack} (L4T {facts.l4t})"] if facts.jetpack else []
    parts = {
        "python": [f"Python {facts.python} on {facts.architecture} at {facts.executable}", *packages("numpy")],
        "ros": [f"ROS 2 {facts.ros}"],
        "cpu": packages("onnx", "opencv"),
        "driver": [*jetson, *filter(None, [facts.driver]), f"for CUDA up to {facts.driver_cuda}"],
        "device": [
            facts.gpu,
            f"compute capability {facts.capability}",
            f"{facts.free_mib} of {facts.total_mib} MiB free",
        ],
        "cuda": [*packages("cupy"), *copies("runtime", facts.runtimes), *copies("NVRTC", facts.nvrtc)],
        "cudnn": [*copies("cuDNN", facts.cudnn), *packages("nvidia-cudnn-frontend")],
        "kernel": ["a convolution compiled for this GPU agrees with the CPU"],
        "model": [f"{facts.model} runs on {facts.model_rung}"],
        "cv_bridge": ["it converts a pixel correctly"],
    }
    return ", ".join(parts.get(stage, [f"an {stage.upper()} convolution on cuDNN agrees with the CPU"]))


def _why_skipped(stage: str, facts: Facts) -> str:
    if stage == "ros":
        return "no ROS 2 is sourced"
    if stage == "cv_bridge":
        return "it is not installed, and the built-in encodings do not need it"
    if stage == "model" and not facts.model:
        return "no model was given"
    return "device is cpu" if facts.device == "cpu" and stage != "model" else "an earlier stage failed"
