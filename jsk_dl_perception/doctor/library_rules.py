"""The rules for CUDA's libraries and what runs on them. Each `check_` returns its stage's first problem, or None."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jsk_dl_perception.doctor.error_kinds import ErrorKind
from jsk_dl_perception.doctor.facts import Facts, parse_version, version_in_use
from jsk_dl_perception.doctor.remedies import TURING, USE_CPU, Problem, best_extra, install_cuda_packages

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
# What the path of a library from one of NVIDIA's pip packages holds.
_FROM_PIP = "-packages/nvidia/"
_CPU_RESULT = "the CPU's result"
# How to get to each back end below the default.
_SETTINGS_OF_BACKEND = {
    "cudnn-fp32": "set precision to fp32",
    "cuda-fp32": "set use_cudnn to false and precision to fp32",
}


def check_cuda(facts: Facts) -> Problem | None:
    """Judge CuPy, the CUDA runtime and NVRTC."""
    if len(facts.cupy) > 1:
        found = f"{' and '.join(facts.cupy)} overwrite each other's files"
        return _package_problem(facts, "two_cupy_wheels", found, needed="one CuPy")
    return (
        _check_pip_copy_on_jetson(facts, "CUDA", facts.runtimes | facts.nvrtc)
        or _check_one_runtime(facts)
        or _check_cuda_version(facts)
        or _check_cupy(facts)
        or _check_headers(facts)
        or _check_cupy_release(facts)
    )


def _check_one_runtime(facts: Facts) -> Problem | None:
    majors = {path: parse_version(version)[:1] for path, version in facts.runtimes.items()}
    if len(set(majors.values())) < 2:
        return None
    keep = 13 if best_extra(facts) == "cuda13" else 12
    both = " and ".join(f"{version} at {path}" for path, version in facts.runtimes.items())
    found = f"there are two CUDA runtimes, {both}"
    problem = _package_problem(facts, "two_cuda_runtimes", found, needed=f"CUDA {keep} alone")
    stray = next(path for path, major in majors.items() if major != (keep,))
    if _FROM_PIP not in stray:
        problem = replace(problem, remedy=f"take {os.path.dirname(stray)} out of /etc/ld.so.conf.d, and run ldconfig")
    return _with_library_path_remedy(facts, problem, [stray])


def _check_cuda_version(facts: Facts) -> Problem | None:
    """Judge whether the CUDA that is there suits the GPU and CuPy."""
    cuda = version_in_use(facts.nvrtc) or version_in_use(facts.runtimes)
    first = _first_version_for_gpu(_FIRST_CUDA, facts)
    needed = f"CUDA {max(first, '12.0', key=parse_version)} or later"
    if cuda and parse_version(cuda) < parse_version(first):
        return _package_problem(facts, "cuda_older_than_gpu", f"CUDA {cuda} is older than {_gpu_name(facts)}", needed)
    if cuda and parse_version(cuda) < (12,):
        return _package_problem(facts, "cuda_too_old", f"CUDA {cuda} is too old for CuPy 14", needed)
    if parse_version(facts.capability) < TURING and (facts.cupy_cuda == 13 or parse_version(cuda) >= (13,)):
        return _package_problem(facts, "cuda_dropped_gpu", f"CUDA 13 has dropped {_gpu_name(facts)}", needed="CUDA 12")
    return None


def _check_cupy(facts: Facts) -> Problem | None:
    if not facts.cupy and "cuda" not in facts.passed:
        return _package_problem(facts, "no_cupy", "CuPy is not installed", needed="CuPy 14")
    if facts.cupy and parse_version(facts.packages[facts.cupy[0]]) < (14,):
        return _package_problem(facts, "cupy_too_old", f"CuPy is {facts.packages[facts.cupy[0]]}", needed="CuPy 14")
    numpy = facts.packages.get("numpy", "2")
    if parse_version(numpy) < (2,):
        return _package_problem(facts, "numpy_too_old", f"NumPy is {numpy}", needed="NumPy 2, for CuPy 14")
    if not facts.nvrtc:
        found = "libnvrtc.so cannot be found"
        return _package_problem(facts, "no_nvrtc", found, needed="NVRTC, which compiles the kernels")
    nvrtc = version_in_use(facts.nvrtc)
    if facts.cupy_cuda and facts.cupy_cuda != parse_version(nvrtc)[0]:
        found = f"{facts.cupy[0]} is for CUDA {facts.cupy_cuda}, but NVRTC is {nvrtc}"
        return _package_problem(facts, "cupy_for_other_cuda", found, needed="both for the same CUDA")
    if error := facts.errors.get("cuda"):
        return _package_problem(facts, "cupy_broken", f"CuPy does not start: {error}", needed="a working CuPy 14")
    return None


def _check_headers(facts: Facts) -> Problem | None:
    if facts.has_cuda_headers is not False:
        return None
    found = "CUDA's runtime is there without its headers, and CuPy compiles nothing until it finds them"
    problem = _package_problem(facts, "no_cuda_headers", found, needed="cuda_runtime.h")
    if facts.is_jetson:
        major, minor = parse_version(version_in_use(facts.nvrtc))[:2]
        return replace(problem, remedy=f"sudo apt install cuda-cudart-dev-{major}-{minor}")
    return problem


def _check_cupy_release(facts: Facts) -> Problem | None:
    version = facts.packages[facts.cupy[0]] if facts.cupy else ""
    if not version or parse_version(version)[:2] == (14, 2):
        return None
    found = f"CuPy is {version}, with which the package has not been run on a GPU"
    return _package_problem(facts, "cupy_untested", found, needed="CuPy 14.2")


def check_cudnn(facts: Facts) -> Problem | None:
    """Judge cuDNN and its frontend."""
    return (
        _check_pip_copy_on_jetson(facts, "cuDNN", facts.cudnn)
        or _check_cudnn_version(facts)
        or _check_one_cudnn(facts)
        or _check_cudnn_start(facts)
    )


def _check_cudnn_version(facts: Facts) -> Problem | None:
    cudnn = version_in_use(facts.cudnn)
    if not cudnn:
        return None
    first = _first_version_for_gpu(_FIRST_CUDNN, facts)
    needed = f"cuDNN {max(first, '9.0', key=parse_version)} or later"
    if parse_version(cudnn) < parse_version(first):
        found = f"cuDNN {cudnn} is older than {_gpu_name(facts)}"
        return _package_problem(facts, "cudnn_older_than_gpu", found, needed)
    if parse_version(cudnn) < (9,):
        problem = _package_problem(facts, "cudnn_too_old", f"cuDNN {cudnn} is too old", needed)
        if facts.jetpack:
            return replace(problem, remedy="upgrade to JetPack 6.1 or later, which has its own cuDNN 9")
        return problem
    if parse_version(cudnn) >= (9, 11) and parse_version(facts.capability) < TURING:
        found = f"cuDNN {cudnn} has dropped {_gpu_name(facts)}"
        return _package_problem(facts, "cudnn_dropped_gpu", found, needed="cuDNN 9.0 to 9.10")
    runtime = version_in_use(facts.runtimes)
    if facts.cudnn_cuda and runtime and parse_version(facts.cudnn_cuda)[0] != parse_version(runtime)[0]:
        found = f"cuDNN {cudnn} is built for CUDA {facts.cudnn_cuda}, but the runtime is {runtime}"
        return _package_problem(facts, "cudnn_for_other_cuda", found, needed="both for the same CUDA")
    return None


def _check_one_cudnn(facts: Facts) -> Problem | None:
    parts = [path for path in facts.libraries if os.path.basename(path).startswith("libcudnn")]
    folders = sorted({os.path.dirname(path) for path in [*facts.cudnn, *parts]})
    if len(folders) < 2:
        return None
    problem = _package_problem(facts, "two_cudnns", f"cuDNN is loaded from {' and '.join(folders)}", needed="one cuDNN")
    return _with_library_path_remedy(facts, problem, [f"{folder}/lib" for folder in folders])


def _check_cudnn_start(facts: Facts) -> Problem | None:
    # The dynamic loader has no status codes: only its text tells which file it has refused.
    error = facts.errors.get("cudnn", "")
    if not version_in_use(facts.cudnn) and "libcudnn" not in error:
        found = f"libcudnn.so cannot be loaded: {error}" if error else "libcudnn.so cannot be loaded"
        return _package_problem(facts, "no_cudnn", found, needed="cuDNN 9")
    frontend = facts.packages.get("nvidia-cudnn-frontend")
    if not (frontend and (1, 19) <= parse_version(frontend) < (1, 27)):
        found = f"the cuDNN frontend is {frontend or 'not installed'}"
        return _package_problem(facts, "wrong_cudnn_frontend", found, needed="nvidia-cudnn-frontend 1.19 to 1.26")
    if error:
        problem = _package_problem(facts, "cudnn_broken", f"cuDNN does not start: {error}", needed="a working cuDNN 9")
        return _with_library_path_remedy(facts, problem, [error])
    return None


def check_kernel(facts: Facts) -> Problem | None:
    """Judge the package's own kernels, compiled for this GPU."""
    error = facts.errors.get("kernel")
    if not error:
        return None
    problem = _package_problem(facts, "kernel_failed", f"a compiled kernel fails: {error}", _CPU_RESULT)
    kind = facts.error_kinds.get("kernel")
    if kind is ErrorKind.UNSUPPORTED_PTX and not facts.jetpack:
        return replace(problem, remedy=f"install a driver for CUDA {version_in_use(facts.nvrtc)}, and reboot")
    if kind is ErrorKind.WRONG_VALUES:
        return replace(problem, remedy=f"{USE_CPU}, and have the GPU tested: it computes wrong values")
    return problem


def check_fp32(facts: Facts) -> Problem | None:
    """Judge the convolution on cuDNN in FP32."""
    error = facts.errors.get("fp32")
    if not error:
        return None
    return _package_problem(facts, "fp32_failed", f"an FP32 convolution on cuDNN fails: {error}", _CPU_RESULT)


def check_fp16(facts: Facts) -> Problem | None:
    """Judge the convolution on cuDNN in FP16."""
    error = facts.errors.get("fp16")
    if not error:
        return None
    problem = _package_problem(facts, "fp16_failed", f"an FP16 convolution on cuDNN fails: {error}", _CPU_RESULT)
    return replace(problem, remedy=_SETTINGS_OF_BACKEND["cudnn-fp32"]) if "fp32" in facts.passed else problem


def check_model(facts: Facts) -> Problem | None:
    """Judge how the user's model has run."""
    error = facts.errors.get("model", "")
    if facts.bad_model:
        needed = "a model that the package can read"
        return Problem("bad_model", error, needed, remedy="correct the model or its path")
    if error and not facts.model_rung:
        needed = "a model that runs on the CPU"
        return Problem("model_failed", error, needed, remedy="fetch or export the model again")
    if not error and not facts.model_failures:
        return None
    found = error or "; ".join(f"on {backend}, {reason}" for backend, reason in facts.model_failures.items())
    if facts.error_kinds.get("model") is ErrorKind.OUT_OF_MEMORY:
        remedy = "use a smaller model, or free the GPU's memory"
        return Problem("model_too_large", found, needed="room on the GPU", remedy=remedy)
    remedy = _SETTINGS_OF_BACKEND.get(facts.model_rung, USE_CPU)
    return Problem("model_fails_on_gpu", found, needed=f"{_CPU_RESULT} on the GPU", remedy=remedy)


def _package_problem(facts: Facts, cause: str, found: str, needed: str) -> Problem:
    """Return a problem whose remedy is to install the right CUDA packages."""
    return Problem(cause, found, needed, remedy=install_cuda_packages(facts))


def _with_library_path_remedy(facts: Facts, problem: Problem, suspects: Sequence[str]) -> Problem:
    """Change the remedy if a suspect names a library that LD_LIBRARY_PATH brings in, which no package would repair."""
    for folder in facts.library_path:
        if any(f"{os.path.realpath(folder)}/lib" in text or f"{folder}/lib" in text for text in suspects):
            return replace(problem, remedy=f"take {folder} out of LD_LIBRARY_PATH")
    return problem


def _check_pip_copy_on_jetson(facts: Facts, name: str, copies: Mapping[str, str]) -> Problem | None:
    path = next((path for path in copies if _FROM_PIP in path), None)
    if facts.jetpack != 6 or path is None:
        return None
    found = f"pip's {name} {copies[path]} at {path} hides the board's, and is not built for a Jetson"
    return _package_problem(facts, f"pip_{name.lower()}_on_jetson", found, needed=f"JetPack's own {name}")


def _first_version_for_gpu(table: Mapping[tuple[int, int], str], facts: Facts) -> str:
    capability = parse_version(facts.capability)
    return next((version for first_capability, version in table.items() if capability >= first_capability), "0")


def _gpu_name(facts: Facts) -> str:
    return f"{facts.gpu} (compute capability {facts.capability})"
