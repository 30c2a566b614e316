"""Why training failed, and what to change. The machine is judged as for inference, but with PyTorch for CuPy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jsk_dl_perception.doctor import machine_rules
from jsk_dl_perception.doctor.facts import Facts, version
from jsk_dl_perception.doctor.remedies import Problem, newer_driver, pip
from jsk_dl_perception.doctor.survey import gather_facts
from jsk_dl_perception.training.config import SSD_SIDES, TrainingConfig

_CHOOSER = "https://pytorch.org/get-started/locally/"


def less_memory(recipe: TrainingConfig) -> str:
    """The setting that saves memory."""
    if recipe.batch_size > 1:
        return f"lower --batch-size from {recipe.batch_size} to {recipe.batch_size // 2}, and go on with --resume"
    smaller = "ssd300 on resnet18" if recipe.model in SSD_SIDES else "a cfg with a smaller width and height"
    return f"--batch-size is 1 already, so free some memory, or choose a smaller --model, such as {smaller}"


def explain(device: str, build: Mapping[str, Any], rung: str) -> str:
    """Look at the machine, and say what keeps this build of PyTorch from that rung."""
    try:
        problem = judge(gather_facts(device, stages=("driver", "device")), build, rung)
    # A machine that cannot start the check must still get its fallback.
    except OSError:
        return ""
    return f". Cause: {problem.found}. Needed: {problem.needed}. Remedy: {problem.remedy}"


def judge(facts: Facts, build: Mapping[str, Any], rung: str) -> Problem:
    """`build` has PyTorch's `version`, its `cuda` and its `architectures`."""
    facts = replace(facts, packages={name: found for name, found in facts.packages.items() if name not in facts.cupy})
    if problem := machine_rules.driver(facts) or machine_rules.device(facts):
        return problem
    torch = f"PyTorch {build.get('version', '')}".strip()
    cuda = version(build.get("cuda", ""))[:1]
    where = "NVIDIA's build for this JetPack" if facts.jetpack else f"one from {_CHOOSER}"
    if build and not cuda:
        return Problem("torch_without_cuda", f"{torch} is built for the CPU only", "a CUDA build", f"install {where}")
    if cuda > version(facts.driver_cuda)[:1]:
        found = f"{torch} is built for CUDA {build['cuda']}, but the driver supports CUDA up to {facts.driver_cuda}"
        needed = f"a build for CUDA {version(facts.driver_cuda)[0]}"
        remedy = f"install {where}, or {newer_driver(facts)}"
        return Problem("torch_newer_than_driver", found, needed, remedy)
    if build.get("architectures") and not any(_runs(each, facts.capability) for each in build["architectures"]):
        found = f"{torch} has no kernels for {facts.gpu}, only for {', '.join(build['architectures'])}"
        return Problem(
            "torch_no_kernels", found, f"a build for compute capability {facts.capability}", f"install {where}"
        )
    copies = [name for name in facts.packages if name.startswith("nvidia-cudnn-cu")]
    if rung.startswith("cudnn") and len(copies) > 1:
        found = f"{' and '.join(copies)} overwrite each other's files"
        remedy = "train in a virtual environment of its own"
        return Problem("two_cudnns", found, f"only the cuDNN of {torch}", remedy)
    remedy = "unset LD_LIBRARY_PATH, which may hide them; failing that, " * bool(facts.library_path)
    remedy += f"install {where}" if facts.jetpack else pip(facts, (), ["torch"], "--force-reinstall")
    found = f"{torch} fails, though the driver and {facts.gpu} work"
    return Problem("torch_broken", found, "the CUDA and cuDNN libraries that it was built with", remedy)


def _runs(architecture: str, capability: str) -> bool:
    """Machine code runs within its major version, and PTX on anything later."""
    built = divmod(next(iter(version(architecture)), 0), 10)
    has = version(capability)
    return built <= has and (architecture.startswith("compute") or built[:1] == has[:1])
