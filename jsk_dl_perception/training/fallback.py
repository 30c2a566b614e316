"""Train on the best back end that works, and explain why the others failed.

Each attempt has a process of its own, and resumes the one before. The machine is judged as for inference, but with
PyTorch in place of CuPy.
"""

import logging
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

from jsk_dl_perception.doctor.facts import Facts, parse_version
from jsk_dl_perception.doctor.gather import MODEL_SECONDS, SELF_TEST_SECONDS, gather_facts
from jsk_dl_perception.doctor.machine_rules import check_device, check_driver
from jsk_dl_perception.doctor.remedies import Problem, install_driver, pip_command
from jsk_dl_perception.engines.backends import Backend, fallback_order
from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.processes import MonitoredChild, describe_exit, stop_child
from jsk_dl_perception.settings import device_name
from jsk_dl_perception.signals import CLEANUP_CALLBACKS
from jsk_dl_perception.training.config import SSD_SIDES, TrainingConfig
from jsk_dl_perception.training.process import (
    INTERRUPTED_STATUS,
    Failure,
    FailureKind,
    Stage,
    Status,
    TorchBuild,
    start_training_process,
)
from jsk_dl_perception.training.run_folder import RunFolder, TrainingResult

_TORCH_DOWNLOADS = "https://pytorch.org/get-started/locally/"

_LOG = logging.getLogger(__name__)
# Enough to write a last checkpoint. A process that is stuck in the driver never ends.
_EXIT_SECONDS = 12.0


def memory_remedy(config: TrainingConfig) -> str:
    """Return what to change so that the run takes less memory."""
    if config.batch_size > 1:
        return f"lower --batch-size from {config.batch_size} to {config.batch_size // 2}, and go on with --resume"
    smaller = "ssd300 on resnet18" if config.model in SSD_SIDES else "a cfg with a smaller width and height"
    return f"--batch-size is 1 already, so free some memory, or choose a smaller --model, such as {smaller}"


def explain_gpu_failure(device: str, build: TorchBuild | None, backend: Backend) -> str:
    """Check the machine, and return the sentences that end a message on why PyTorch cannot use this back end."""
    try:
        problem = find_problem(gather_facts(device, stages=("driver", "device")), build, backend)
    except OSError:
        # A machine that cannot start the check must still get its fallback.
        return ""
    return f". Cause: {problem.found}. Needed: {problem.needed}. Remedy: {problem.remedy}"


def find_problem(facts: Facts, build: TorchBuild | None, backend: Backend) -> Problem:
    """Return the likeliest cause of a back end's failure. `build` is None if PyTorch crashed while it was imported."""
    without_cupy = {name: version for name, version in facts.packages.items() if name not in facts.cupy}
    facts = replace(facts, packages=without_cupy)
    torch_name = f"PyTorch {build.version}" if build else "PyTorch"
    return (
        check_driver(facts)
        or check_device(facts)
        or (_check_build(facts, build, torch_name) if build else None)
        or (_check_cudnn(facts, torch_name) if backend.use_cudnn else None)
        or _broken_installation(facts, torch_name)
    )


def _check_build(facts: Facts, build: TorchBuild, torch_name: str) -> Problem | None:
    cuda_major = parse_version(build.cuda)[:1]
    driver_major = parse_version(facts.driver_cuda)[:1]
    remedy = _install_other_build(facts)
    if not cuda_major:
        return Problem("torch_without_cuda", f"{torch_name} is built for the CPU only", "a CUDA build", remedy)
    if cuda_major > driver_major:
        found = f"{torch_name} is built for CUDA {build.cuda}, but the driver supports CUDA up to {facts.driver_cuda}"
        needed = f"a build for CUDA {driver_major[0]}"
        return Problem("torch_newer_than_driver", found, needed, f"{remedy}, or {install_driver(facts)}")
    if build.architectures and not any(_runs_on(name, facts.capability) for name in build.architectures):
        found = f"{torch_name} has no kernels for {facts.gpu}, only for {', '.join(build.architectures)}"
        return Problem("torch_no_kernels", found, f"a build for compute capability {facts.capability}", remedy)
    return None


def _check_cudnn(facts: Facts, torch_name: str) -> Problem | None:
    copies = [name for name in facts.packages if name.startswith("nvidia-cudnn-cu")]
    if len(copies) < 2:
        return None
    found = f"{' and '.join(copies)} overwrite each other's files"
    return Problem("two_cudnns", found, f"only the cuDNN of {torch_name}", "train in a virtual environment of its own")


def _broken_installation(facts: Facts, torch_name: str) -> Problem:
    remedy = _install_other_build(facts) if facts.jetpack else pip_command(facts, install=["torch"], reinstall=True)
    if facts.library_path:
        remedy = f"unset LD_LIBRARY_PATH, which may hide them; failing that, {remedy}"
    found = f"{torch_name} fails, though the driver and {facts.gpu} work"
    return Problem("torch_broken", found, "the CUDA and cuDNN libraries that it was built with", remedy)


def _install_other_build(facts: Facts) -> str:
    return "install NVIDIA's build for this JetPack" if facts.jetpack else f"install one from {_TORCH_DOWNLOADS}"


def _runs_on(architecture: str, capability: str) -> bool:
    """Return whether code for an architecture such as `sm_86` runs on a GPU of a capability such as `8.9`.

    Machine code runs within its major version, and PTX, which is named `compute_86`, on anything later.
    """
    numbers = parse_version(architecture)
    built_for = divmod(numbers[0] if numbers else 0, 10)
    gpu = parse_version(capability)
    return built_for <= gpu and (architecture.startswith("compute") or built_for[:1] == gpu[:1])


def train(config: TrainingConfig, folder: RunFolder, resume: bool, lock: int) -> TrainingResult:
    """Train to the end, and return the result. `lock` is what `folder.locked` yields.

    Raises InputError for bad input, and DetectorError for any other failure that no lower back end can avoid.
    """
    device = device_name(config.device)
    # Without cuDNN, PyTorch gains little from FP16.
    precision = config.precision if config.use_cudnn else "fp32"
    backend, *lower = fallback_order(device, precision, config.use_cudnn, config.cpu_fallback)
    explanation = ""
    while True:
        with start_training_process(config, folder.path, backend, resume, lock) as child:
            status = _monitor(child, backend)
            if status.result:
                return status.result
            failure = status.failure or _failure_of_exit(child.process.returncode or 0)
        _raise_if_final(failure, backend, config)

        reason = failure.message
        if status.stage <= Stage.SELF_TEST:
            explanation = explanation or explain_gpu_failure(device, status.torch_build, backend)
            reason += explanation
        lower = [candidate for candidate in lower if _is_worth_trying(candidate, backend, status)]
        if not lower:
            raise DetectorError(f"the GPU cannot be used, and --no-cpu-fallback forbids the CPU: {reason}")
        backend = lower.pop(0)
        resume = resume or status.stage is Stage.TRAINING
        title = "the CPU, which is many times slower" if backend.is_last_resort else backend.name
        _LOG.warning("stepping down to %s: %s", title, reason)


def _monitor(child: MonitoredChild, backend: Backend) -> Status:
    """Follow an attempt until its process ends or hangs, and return its last status."""

    def stop_gently() -> None:
        # On SIGTERM it saves a checkpoint before it ends.
        stop_child(child.process, _EXIT_SECONDS, signal.SIGTERM)

    CLEANUP_CALLBACKS.add(stop_gently)
    status = Status()
    try:
        for report in child.reports():
            status = Status.from_report(report)
            # On the CPU, a step may take any time.
            if not backend.is_last_resort:
                child.set_time_limit(_time_limit(status))
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(_EXIT_SECONDS)
    except TimeoutError as error:
        stop_child(child.process, _EXIT_SECONDS)
        status = replace(status, failure=Failure(FailureKind.BACKEND, f"the training process {error}"))
    finally:
        stop_gently()
        CLEANUP_CALLBACKS.discard(stop_gently)
    return status


def _time_limit(status: Status) -> float | None:
    """Return the seconds in which the next report must come, or None if it may take any time."""
    if status.stage in (Stage.STARTING_DEVICE, Stage.SELF_TEST):
        return SELF_TEST_SECONDS
    if status.stage is Stage.TRAINING and status.device_is_busy:
        return MODEL_SECONDS
    return None


def _failure_of_exit(return_code: int) -> Failure:
    """Return the failure of a process that ended without reporting one."""
    if return_code == -signal.SIGKILL:
        return Failure(FailureKind.OUT_OF_MEMORY, "the training process was killed, as happens when memory runs out")
    if return_code in (INTERRUPTED_STATUS, -signal.SIGINT, -signal.SIGTERM):
        return Failure(FailureKind.OTHER, "the training process was stopped; go on with --resume")
    return Failure(FailureKind.BACKEND, f"the training process {describe_exit(return_code)}")


def _raise_if_final(failure: Failure, backend: Backend, config: TrainingConfig) -> None:
    """Raise the failure as an error, unless a lower back end may do better."""
    if failure.kind is FailureKind.BAD_INPUT:
        raise InputError(failure.message)
    if failure.kind is FailureKind.OUT_OF_MEMORY:
        raise DetectorError(f"{failure.message}; {memory_remedy(config)}")
    if failure.kind is FailureKind.OTHER or backend.is_last_resort:
        raise DetectorError(failure.message)


def _is_worth_trying(candidate: Backend, failed: Backend, status: Status) -> bool:
    if status.backend_name is None:
        # CUDA did not start, so no back end on the GPU can work.
        return candidate.engine != failed.engine
    # On an old GPU, `auto` has already been FP32.
    return candidate.name != status.backend_name
