"""What is wrong with a machine's Python, driver or GPU. Each rule gives its stage's first problem, or None."""

from dataclasses import replace

from jsk_dl_perception.doctor.facts import Facts, version
from jsk_dl_perception.doctor.remedies import USE_CPU, Problem, newer_driver, pip, right_packages

# The first driver of each CUDA.
_DRIVERS = {12: "525.60.13", 13: "580.65.06"}
_PACKAGES = {
    "PIL": "pillow",
    "numpy": "numpy",
    "cv2": "opencv-python-headless",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
}
_NO_DEVICE = "CUDA_ERROR_NO_DEVICE"
_LEAST_FREE_MIB = 200
_ORIN = (8, 7)


def python(facts: Facts) -> Problem | None:
    """The interpreter and NumPy."""
    if error := facts.errors.get("python"):
        remedy = pip(facts, (), ["numpy"], "--force-reinstall")
        return Problem("numpy_broken", f"NumPy cannot be imported: {error}", "NumPy 1 or 2", remedy)
    return None


def ros(facts: Facts) -> Problem | None:
    """The sourced ROS 2."""
    if not (error := facts.errors.get("ros")):
        return None
    found = f"ROS {facts.ros} is sourced, but Python {facts.python} cannot import it: {error}"
    for package in ("vision_msgs", "diagnostic_msgs"):
        if f"No module named '{package}'" in error:
            remedy = f"sudo apt install ros-{facts.ros}-{package.replace('_', '-')}"
            return Problem("ros_package_missing", found, package, remedy)
    remedy = "make the virtual environment again: /usr/bin/python3 -m venv --clear --system-site-packages .venv"
    return Problem("ros_broken", found, "the Python that ROS 2 was built for, with the system's packages", remedy)


def cv_bridge(facts: Facts) -> Problem | None:
    """cv_bridge, which only unusual encodings need."""
    if not (error := facts.errors.get("cv_bridge")):
        return None
    found = f"cv_bridge does not work with NumPy {facts.packages.get('numpy', '')}: {error}"
    remedy = "none, if the camera has a built-in encoding; otherwise set it to one, or build cv_bridge for this NumPy"
    return Problem("cv_bridge_broken", found, "cv_bridge, but only for an encoding that is not built in", remedy)


def cpu(facts: Facts) -> Problem | None:
    """OpenCV, Pillow, ONNX and ONNX Runtime."""
    if not (error := facts.errors.get("cpu")):
        return None
    package = _PACKAGES.get(facts.importing, "onnxruntime")
    installed = facts.packages.get(package, "")
    found = f"{f'{package} {installed}'.strip()} fails: {error}"
    if package == "onnxruntime" and "Illegal instruction" in error:
        # 1.21.0 needs instructions that a Raspberry Pi 4 lacks. The release before it does not.
        other = "onnxruntime!=1.21.0" if installed == "1.21.0" else "onnxruntime<1.21"
        needed = f"a build for this {facts.architecture} processor"
        return Problem("onnxruntime_illegal_instruction", found, needed, pip(facts, (), [other]))
    # The variants of a package share their files, so all of them have to go.
    family = {"cv2": "opencv-", "onnxruntime": "onnxruntime"}.get(facts.importing)
    remove = [name for name in facts.packages if (name.startswith(family) if family else name == package)]
    return Problem("cpu_runtime_broken", found, f"one working {package}", pip(facts, remove, [package]))


def driver(facts: Facts) -> Problem | None:
    """The driver, and whether this process can reach it."""
    if facts.jetpack and facts.jetpack < 6:
        return _old_jetpack(facts)
    if not facts.driver_cuda and not facts.driver_error:
        return _no_driver(facts)
    if trouble := _driver_trouble(facts):
        return trouble
    has = f"driver {facts.driver}".strip() + f" supports CUDA up to {facts.driver_cuda}"
    if version(facts.driver_cuda) < (12,):
        return Problem("driver_too_old", has, f"driver {_DRIVERS[12]} or later, for CUDA 12", newer_driver(facts))
    if facts.cupy_cuda == 13 and version(facts.driver_cuda) < (13,):
        found = f"{has}, but {facts.cupy[0]} is for CUDA 13"
        needed = f"CUDA 12 packages, or driver {_DRIVERS[13]} or later"
        return Problem("wheel_newer_than_driver", found, needed, right_packages(facts))
    return None


def _old_jetpack(facts: Facts) -> Problem:
    found = f"JetPack {facts.jetpack} (L4T {facts.l4t}) has CUDA {facts.driver_cuda or 'older than 12'}"
    if version(facts.capability) >= _ORIN or "Orin" in facts.board:
        remedy = "flash JetPack 6.1 or later, and use its own CUDA and cuDNN"
    else:
        remedy = f"{USE_CPU}: JetPack 6 does not run on this board, and pip's CUDA packages are not made for it"
    return Problem("jetpack_too_old", found, "JetPack 6, since CuPy 14 needs CUDA 12", remedy)


def _no_driver(facts: Facts) -> Problem:
    error = facts.errors.get("driver", "")
    if error and not error.startswith("OSError"):
        return Problem("driver_broken", f"the driver does not answer: {error}", "a working driver", "reboot")
    if facts.nvidia_hardware is False and "/dev/dxg" not in facts.device_files:
        return _no_gpu(facts)
    if facts.container:
        return _not_passed_in(facts)
    if facts.nvidia_hardware is None:
        return _no_gpu(facts)
    found = "there is an NVIDIA GPU, but no NVIDIA driver: libcuda.so.1 cannot be loaded"
    return Problem("no_driver", found, f"driver {_DRIVERS[12]} or later", newer_driver(facts))


def _no_gpu(facts: Facts) -> Problem:
    found = f"this {facts.architecture} machine has no NVIDIA GPU and no NVIDIA driver"
    return Problem("no_gpu", found, "an NVIDIA GPU, for device cuda", f"{USE_CPU}; nothing needs to be installed")


def _not_passed_in(facts: Facts) -> Problem:
    flag = "--runtime nvidia" if facts.board or facts.jetpack else "--gpus all"
    remedy = f"start the container with {flag}; the host needs NVIDIA's driver and Container Toolkit"
    return Problem("gpu_not_passed_in", "this container has been given no GPU", "the host's GPU and driver", remedy)


def _driver_trouble(facts: Facts) -> Problem | None:
    """Why a driver that is there does not start."""
    error = facts.driver_error or facts.errors.get("driver", "")
    if not error or (error == _NO_DEVICE and facts.visible_devices is not None):
        return None
    found = f"the driver does not start: {error}"
    if denied := [path for path, allowed in facts.device_files.items() if not allowed]:
        remedy = "sudo usermod -aG video,render $USER, and log in again"
        return Problem("no_permission", found, f"permission to open {denied[0]}", remedy)
    if "STUB" in error:
        needed = "the driver's libcuda.so.1, not the toolkit's stub"
        return Problem("driver_stub", found, needed, "take the toolkit's stubs folder out of LD_LIBRARY_PATH")
    if facts.container and not facts.device_files:
        return _not_passed_in(facts)
    if "MISMATCH" in error or "COMPAT" in error:
        remedy = "reboot, since the driver has been updated while it ran"
        if facts.container:
            remedy = "remove /usr/local/cuda/compat from the container, so that the host's libcuda is used"
        return Problem("driver_mismatch", found, f"a libcuda of the kernel module's version {facts.driver}", remedy)
    if error == _NO_DEVICE and not facts.driver and not facts.jetpack:
        if facts.nvidia_hardware is False:
            return replace(_no_gpu(facts), found="this machine has NVIDIA's driver but no NVIDIA GPU")
        remedy = "sudo modprobe nvidia; if Secure Boot refuses it, enrol the driver's key"
        return Problem("driver_not_loaded", found, "the nvidia kernel module", remedy)
    return Problem("driver_broken", found, "a working driver", "reboot; CUDA often fails like this after a suspend")


def device(facts: Facts) -> Problem | None:
    """The GPU that is asked for."""
    error = facts.errors.get("device", "")
    visible = facts.visible_devices
    if facts.driver_error and _driver_trouble(facts):
        return None
    if not facts.gpu and not error:
        found = f"there is no {facts.device}: CUDA sees {facts.gpu_count} GPU{'s' * (facts.gpu_count != 1)}"
        if not facts.gpu_count and visible is not None:
            found += f", since CUDA_VISIBLE_DEVICES is {visible!r}"
            return Problem("gpu_hidden", found, "a visible GPU", "unset CUDA_VISIBLE_DEVICES")
        remedy = "set device to cuda:0" if facts.gpu_count else USE_CPU
        return Problem("no_such_gpu", found, f"{facts.index + 1} or more", remedy)
    if facts.capability and version(facts.capability) < (5, 0):
        found = f"{facts.gpu} has compute capability {facts.capability}"
        return Problem("gpu_too_old", found, "5.0 or more, for CUDA 12", USE_CPU)
    others = f"stop the programs that hold it; {'tegrastats' if facts.jetpack else 'nvidia-smi'} shows its use"
    if "OUT_OF_MEMORY" in error or (facts.free_mib is not None and facts.free_mib < _LEAST_FREE_MIB):
        found = f"{facts.gpu} has {facts.free_mib or 0} MiB of memory free"
        return Problem("gpu_memory_full", found, f"{_LEAST_FREE_MIB} MiB, and room for the model", others)
    if error:
        remedy = others if "UNAVAILABLE" in error else "reboot"
        return Problem("gpu_unusable", f"{facts.device} cannot be opened: {error}", "a CUDA context", remedy)
    return None
