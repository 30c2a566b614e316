"""What is wrong with a machine's CUDA libraries. Each rule gives its stage's first problem, or None."""

import os
from dataclasses import replace

from jsk_dl_perception.doctor.facts import Facts, in_use, version
from jsk_dl_perception.doctor.remedies import TURING, USE_CPU, Problem, best_extra, right_packages

# The first CUDA and the first cuDNN that know the GPUs from each compute capability on.
_FIRST_CUDA = {
    (12, 1): "12.9",
    (12, 0): "12.8",
    (11, 0): "13.0",
    (10, 3): "12.9",
    (10, 0): "12.8",
    (8, 9): "11.8",
    (8, 7): "11.4",
    (8, 6): "11.1",
    (8, 0): "11.0",
    (7, 5): "10.0",
}
_FIRST_CUDNN = {(10, 0): "9.7", (8, 0): "8.0", (7, 5): "7.3"}


def _first(table: dict[tuple[int, int], str], facts: Facts) -> str:
    return next((first for capability, first in table.items() if version(facts.capability) >= capability), "0")


def _gpu(facts: Facts) -> str:
    return f"{facts.gpu} (compute capability {facts.capability})"


def _repair(facts: Facts, cause: str, found: str, needed: str) -> Problem:
    return Problem(cause, found, needed, right_packages(facts))


def _from_pip(facts: Facts, name: str, copies: dict[str, str]) -> Problem | None:
    path = next((path for path in copies if "-packages/nvidia/" in path), None)
    if facts.jetpack != 6 or path is None:
        return None
    found = f"pip's {name} {copies[path]} at {path} hides the board's, and is not built for a Jetson"
    return _repair(facts, f"pip_{name.lower()}_on_jetson", found, f"JetPack's own {name}")


def _unless_on_library_path(facts: Facts, problem: Problem, suspects: list[str]) -> Problem:
    """No package would repair a stray library that LD_LIBRARY_PATH brings in."""
    for folder in facts.library_path:
        if any(f"{os.path.realpath(folder)}/lib" in text or f"{folder}/lib" in text for text in suspects):
            return replace(problem, remedy=f"take {folder} out of LD_LIBRARY_PATH")
    return problem


def cuda(facts: Facts) -> Problem | None:
    """CuPy, the CUDA runtime and NVRTC."""
    if len(facts.cupy) > 1:
        return _repair(facts, "two_cupy_wheels", f"{' and '.join(facts.cupy)} overwrite each other's files", "one CuPy")
    if problem := _from_pip(facts, "CUDA", facts.runtimes | facts.nvrtc) or _two_runtimes(facts) or _toolkit(facts):
        return problem
    error = facts.errors.get("cuda", "")
    if not facts.cupy and "cuda" not in facts.passed:
        return _repair(facts, "no_cupy", "CuPy is not installed", "CuPy 14")
    if facts.cupy and version(facts.packages[facts.cupy[0]]) < (14,):
        return _repair(facts, "cupy_too_old", f"CuPy is {facts.packages[facts.cupy[0]]}", "CuPy 14")
    if version(facts.packages.get("numpy", "2")) < (2,):
        return _repair(facts, "numpy_too_old", f"NumPy is {facts.packages['numpy']}", "NumPy 2, for CuPy 14")
    if not facts.nvrtc:
        return _repair(facts, "no_nvrtc", "libnvrtc.so cannot be found", "NVRTC, which compiles the kernels")
    if facts.cupy_cuda and facts.cupy_cuda != version(in_use(facts.nvrtc))[0]:
        found = f"{facts.cupy[0]} is for CUDA {facts.cupy_cuda}, but NVRTC is {in_use(facts.nvrtc)}"
        return _repair(facts, "cupy_for_other_cuda", found, "both for the same CUDA")
    return _repair(facts, "cupy_broken", f"CuPy does not start: {error}", "a working CuPy 14") if error else None


def _two_runtimes(facts: Facts) -> Problem | None:
    if len({version(found)[:1] for found in facts.runtimes.values()}) < 2:
        return None
    keep = 13 if best_extra(facts) == "cuda13" else 12
    both = " and ".join(f"{found} at {path}" for path, found in facts.runtimes.items())
    problem = _repair(facts, "two_cuda_runtimes", f"there are two CUDA runtimes, {both}", f"CUDA {keep} alone")
    stray = next(path for path, found in facts.runtimes.items() if version(found)[:1] != (keep,))
    if "-packages/nvidia/" not in stray:
        problem = replace(problem, remedy=f"take {os.path.dirname(stray)} out of /etc/ld.so.conf.d, and run ldconfig")
    return _unless_on_library_path(facts, problem, [stray])


def _toolkit(facts: Facts) -> Problem | None:
    """Whether the CUDA that is there suits the GPU and CuPy."""
    found = in_use(facts.nvrtc) or in_use(facts.runtimes)
    first = _first(_FIRST_CUDA, facts)
    needed = f"CUDA {max(first, '12.0', key=version)} or later"
    if found and version(found) < version(first):
        return _repair(facts, "cuda_older_than_gpu", f"CUDA {found} is older than {_gpu(facts)}", needed)
    if found and version(found) < (12,):
        return _repair(facts, "cuda_too_old", f"CUDA {found} is too old for CuPy 14", needed)
    if version(facts.capability) < TURING and (facts.cupy_cuda == 13 or version(found) >= (13,)):
        return _repair(facts, "cuda_dropped_gpu", f"CUDA 13 has dropped {_gpu(facts)}", "CUDA 12")
    return None


def cudnn(facts: Facts) -> Problem | None:
    """cuDNN and its frontend."""
    found = in_use(facts.cudnn)
    error = facts.errors.get("cudnn", "")
    if problem := _from_pip(facts, "cuDNN", facts.cudnn) or (found and _cudnn_version(facts, found)):
        return problem
    parts = {*facts.cudnn, *(path for path in facts.libraries if os.path.basename(path).startswith("libcudnn"))}
    if len(folders := sorted({os.path.dirname(path) for path in parts})) > 1:
        problem = _repair(facts, "two_cudnns", f"cuDNN is loaded from {' and '.join(folders)}", "one cuDNN")
        return _unless_on_library_path(facts, problem, [f"{folder}/lib" for folder in folders])
    if not found and "libcudnn" not in error:
        return _repair(facts, "no_cudnn", f"libcudnn.so cannot be loaded{error and ': '}{error}", "cuDNN 9")
    frontend = facts.packages.get("nvidia-cudnn-frontend")
    if not (frontend and (1, 19) <= version(frontend) < (1, 27)):
        found = f"the cuDNN frontend is {frontend or 'not installed'}"
        return _repair(facts, "wrong_cudnn_frontend", found, "nvidia-cudnn-frontend 1.19 to 1.26")
    if error:
        problem = _repair(facts, "cudnn_broken", f"cuDNN does not start: {error}", "a working cuDNN 9")
        return _unless_on_library_path(facts, problem, [error])
    return None


def _cudnn_version(facts: Facts, found: str) -> Problem | None:
    first = _first(_FIRST_CUDNN, facts)
    toolkit = in_use(facts.runtimes)
    needed = f"cuDNN {max(first, '9.0', key=version)} or later"
    if version(found) < version(first):
        return _repair(facts, "cudnn_older_than_gpu", f"cuDNN {found} is older than {_gpu(facts)}", needed)
    if version(found) < (9,):
        problem = _repair(facts, "cudnn_too_old", f"cuDNN {found} is too old", needed)
        remedy = "upgrade to JetPack 6.1 or later, which has its own cuDNN 9"
        return replace(problem, remedy=remedy) if facts.jetpack else problem
    if version(found) >= (9, 11) and version(facts.capability) < TURING:
        return _repair(facts, "cudnn_dropped_gpu", f"cuDNN {found} has dropped {_gpu(facts)}", "cuDNN 9.0 to 9.10")
    if facts.cudnn_cuda and toolkit and version(facts.cudnn_cuda)[0] != version(toolkit)[0]:
        text = f"cuDNN {found} is built for CUDA {facts.cudnn_cuda}, but the runtime is {toolkit}"
        return _repair(facts, "cudnn_for_other_cuda", text, "both for the same CUDA")
    return None


def kernel(facts: Facts) -> Problem | None:
    """The package's own kernels, compiled for this GPU."""
    if not (error := facts.errors.get("kernel")):
        return None
    problem = _repair(facts, "kernel_failed", f"a compiled kernel fails: {error}", "the CPU's result")
    if "PTX" in error and not facts.jetpack:
        return replace(problem, remedy=f"install a driver for CUDA {in_use(facts.nvrtc)}, and reboot")
    if "differs" in error:
        return replace(problem, remedy=f"{USE_CPU}, and have the GPU tested: it computes wrong values")
    return problem


def fp32(facts: Facts) -> Problem | None:
    """A convolution on cuDNN in FP32."""
    if not (error := facts.errors.get("fp32")):
        return None
    return _repair(facts, "fp32_failed", f"an FP32 convolution on cuDNN fails: {error}", "the CPU's result")


def fp16(facts: Facts) -> Problem | None:
    """A convolution on cuDNN in FP16."""
    if not (error := facts.errors.get("fp16")):
        return None
    problem = _repair(facts, "fp16_failed", f"an FP16 convolution on cuDNN fails: {error}", "the CPU's result")
    return replace(problem, remedy="set precision to fp32") if "fp32" in facts.passed else problem
