"""The rules for a machine's Python, driver and GPU. Each `check_` returns its stage's first problem, or None."""

from dataclasses import replace

from jsk_dl_perception.doctor.error_kinds import ErrorKind
from jsk_dl_perception.doctor.facts import Facts, parse_version
from jsk_dl_perception.doctor.remedies import USE_CPU, Problem, install_cuda_packages, install_driver, pip_command

# The first driver of each CUDA.
_FIRST_DRIVER = {12: "525.60.13", 13: "580.65.06"}
_PACKAGE_OF_MODULE = {
    "PIL": "pillow",
    "numpy": "numpy",
    "cv2": "opencv-python-headless",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
}
# How the names start of the packages that share a module's files.
_VARIANTS_OF_MODULE = {"cv2": "opencv-", "onnxruntime": "onnxruntime"}
# NumPy 1, and the last releases of our dependencies that take it.
_NUMPY_1 = ("numpy<2", "ml-dtypes<0.6", "opencv-python-headless<4.12")
# The statuses of libcuda that have a remedy of their own.
_NO_DEVICE = "CUDA_ERROR_NO_DEVICE"
_STUB_LIBRARY = "CUDA_ERROR_STUB_LIBRARY"
_VERSION_MISMATCHES = ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE")
_MIN_FREE_MIB = 200
_MIN_CAPABILITY = (5, 0)
_ORIN = (8, 7)
# Under WSL, the GPU is behind this file and not on the bus.
_WSL_DEVICE = "/dev/dxg"


def check_python(facts: Facts) -> Problem | None:
    """Judge the interpreter, NumPy, and the system's packages that pip's have left behind."""
    error = facts.errors.get("python")
    if not error:
        return _check_colcon(facts) or _check_matplotlib(facts)
    return Problem(
        "numpy_broken",
        found=f"NumPy cannot be imported: {error}",
        needed="NumPy 1 or 2",
        remedy=pip_command(facts, install=["numpy"], reinstall=True),
    )


def _check_colcon(facts: Facts) -> Problem | None:
    setuptools = facts.packages.get("setuptools", "")
    packaging = facts.packages.get("packaging", "22")
    # From 71 on, setuptools prefers the installed `packaging` to its own copy.
    if parse_version(setuptools) < (71,) or parse_version(packaging) >= (22,):
        return None
    return Problem(
        "colcon_broken",
        found=f"setuptools {setuptools} fails with packaging {packaging}, so colcon cannot build",
        needed="packaging 24.2 or later",
        remedy=pip_command(facts, install=["packaging>=24.2", "setuptools<80"]),
    )


def _check_matplotlib(facts: Facts) -> Problem | None:
    matplotlib = facts.packages.get("matplotlib")
    numpy = facts.packages.get("numpy", "")
    if not (matplotlib and "torch" in facts.packages):
        return None
    if parse_version(numpy) < (2,) or parse_version(matplotlib) >= (3, 8, 4):
        return None
    return Problem(
        "matplotlib_too_old",
        found=f"Matplotlib {matplotlib}, which training draws with, fails under NumPy {numpy}",
        needed="Matplotlib 3.8.4 or later",
        remedy=pip_command(facts, install=["matplotlib>=3.8.4"]),
    )


def check_ros(facts: Facts) -> Problem | None:
    """Judge the ROS 2 that is sourced."""
    error = facts.errors.get("ros")
    if not error:
        return None
    found = f"ROS {facts.ros} is sourced, but Python {facts.python} cannot import it: {error}"
    package = facts.missing_ros_module
    if package in ("vision_msgs", "diagnostic_msgs"):
        remedy = f"sudo apt install ros-{facts.ros}-{package.replace('_', '-')}"
        return Problem("ros_package_missing", found, needed=package, remedy=remedy)
    return Problem(
        "ros_broken",
        found,
        needed="the Python that ROS 2 was built for, with the system's packages",
        remedy="make the virtual environment again: /usr/bin/python3 -m venv --clear --system-site-packages .venv",
    )


def check_cv_bridge(facts: Facts) -> Problem | None:
    """Judge cv_bridge, which only unusual encodings need."""
    error = facts.errors.get("cv_bridge")
    if not error:
        return None
    remedy = "none, if the camera has a built-in encoding; otherwise set it to one, or build cv_bridge for this NumPy"
    if parse_version(facts.packages.get("numpy", "")) >= (2,):
        if facts.cupy:
            remedy += ". Start other nodes from a shell in which this environment is not activated"
        else:
            remedy = f"go back to NumPy 1: {pip_command(facts, install=_NUMPY_1)}"
    return Problem(
        "cv_bridge_broken",
        found=f"cv_bridge does not work with NumPy {facts.packages.get('numpy', '')}: {error}",
        needed="cv_bridge, but only for an encoding that is not built in",
        remedy=remedy,
    )


def check_cpu(facts: Facts) -> Problem | None:
    """Judge OpenCV, Pillow, ONNX and ONNX Runtime."""
    error = facts.errors.get("cpu")
    if not error:
        return None
    package = _PACKAGE_OF_MODULE.get(facts.importing, "onnxruntime")
    version = facts.packages.get(package)
    found = f"{package} {version} fails: {error}" if version else f"{package} fails: {error}"
    if package == "onnxruntime" and facts.error_kinds.get("cpu") is ErrorKind.ILLEGAL_INSTRUCTION:
        # 1.21.0 needs instructions that a Raspberry Pi 4 lacks. The release before it does not.
        requirement = "onnxruntime!=1.21.0" if version == "1.21.0" else "onnxruntime<1.21"
        return Problem(
            "onnxruntime_illegal_instruction",
            found,
            needed=f"a build for this {facts.architecture} processor",
            remedy=pip_command(facts, install=[requirement]),
        )
    if package == "onnxruntime" and facts.error_kinds.get("cpu") is ErrorKind.ABORTED and facts.offline_cores:
        return _offline_cores(facts, found)
    # The variants of a package share their files, so all of them have to go.
    prefix = _VARIANTS_OF_MODULE.get(facts.importing)
    installed = [name for name in facts.packages if (name.startswith(prefix) if prefix else name == package)]
    remedy = pip_command(facts, remove=installed, install=[package])
    return Problem("cpu_runtime_broken", found, needed=f"one working {package}", remedy=remedy)


def _offline_cores(facts: Facts, found: str) -> Problem:
    if facts.is_jetson:
        # On every Orin, mode 0 has all cores online.
        remedy = "choose a power mode with all cores online: sudo nvpmodel -m 0, and reboot if it asks"
    else:
        remedy = f"switch all cores on: sudo chcpu --enable {facts.present_cores}"
    return Problem(
        "onnxruntime_offline_cores",
        found=f"{facts.offline_cores}, and {found}",
        needed="all cores online, or ONNX Runtime 1.25, which needs Python 3.11",
        remedy=remedy,
    )


def check_driver(facts: Facts) -> Problem | None:
    """Judge the driver, and whether this process can reach it."""
    if facts.jetpack and facts.jetpack < 6:
        return _old_jetpack(facts)
    if not facts.driver_cuda and not facts.driver_error:
        return _no_driver(facts)
    return _check_driver_start(facts) or _check_driver_version(facts)


def _old_jetpack(facts: Facts) -> Problem:
    found = f"JetPack {facts.jetpack} (L4T {facts.l4t}) has CUDA {facts.driver_cuda or 'older than 12'}"
    if parse_version(facts.capability) >= _ORIN or "Orin" in facts.board:
        remedy = "flash JetPack 6.1 or later, and use its own CUDA and cuDNN"
    else:
        remedy = f"{USE_CPU}: JetPack 6 does not run on this board, and pip's CUDA packages are not made for it"
    return Problem("jetpack_too_old", found, needed="JetPack 6, since CuPy 14 needs CUDA 12", remedy=remedy)


def _no_driver(facts: Facts) -> Problem:
    """Return why libcuda has said nothing."""
    error = facts.errors.get("driver")
    if error and facts.error_kinds.get("driver") is not ErrorKind.LIBRARY_NOT_LOADED:
        found = f"the driver does not answer: {error}"
        return Problem("driver_broken", found, needed="a working driver", remedy="reboot")
    if facts.nvidia_hardware is False and _WSL_DEVICE not in facts.device_files:
        return _no_gpu(facts)
    if facts.container:
        return _gpu_not_passed_in(facts)
    if facts.nvidia_hardware is None:
        return _no_gpu(facts)
    return Problem(
        "no_driver",
        found="there is an NVIDIA GPU, but no NVIDIA driver: libcuda.so.1 cannot be loaded",
        needed=f"driver {_FIRST_DRIVER[12]} or later",
        remedy=install_driver(facts),
    )


def _no_gpu(facts: Facts) -> Problem:
    return Problem(
        "no_gpu",
        found=f"this {facts.architecture} machine has no NVIDIA GPU and no NVIDIA driver",
        needed="an NVIDIA GPU, for device cuda",
        remedy=f"{USE_CPU}; nothing needs to be installed",
    )


def _gpu_not_passed_in(facts: Facts) -> Problem:
    flag = "--runtime nvidia" if facts.board or facts.jetpack else "--gpus all"
    return Problem(
        "gpu_not_passed_in",
        found="this container has been given no GPU",
        needed="the host's GPU and driver",
        remedy=f"start the container with {flag}; the host needs NVIDIA's driver and Container Toolkit",
    )


def _check_driver_start(facts: Facts) -> Problem | None:
    """Return why a driver that is there does not start."""
    status = facts.driver_error
    error = status or facts.errors.get("driver")
    # A GPU that CUDA_VISIBLE_DEVICES hides is the problem of the `device` stage.
    if not error or (status == _NO_DEVICE and facts.visible_devices is not None):
        return None
    found = f"the driver does not start: {error}"
    if denied := [path for path, allowed in facts.device_files.items() if not allowed]:
        remedy = "sudo usermod -aG video,render $USER, and log in again"
        return Problem("no_permission", found, needed=f"permission to open {denied[0]}", remedy=remedy)
    if status == _STUB_LIBRARY:
        needed = "the driver's libcuda.so.1, not the toolkit's stub"
        return Problem("driver_stub", found, needed, remedy="take the toolkit's stubs folder out of LD_LIBRARY_PATH")
    if facts.container and not facts.device_files:
        return _gpu_not_passed_in(facts)
    if status in _VERSION_MISMATCHES:
        needed = f"a libcuda of the kernel module's version {facts.driver}"
        if facts.container:
            remedy = "remove /usr/local/cuda/compat from the container, so that the host's libcuda is used"
        else:
            remedy = "reboot, since the driver has been updated while it ran"
        return Problem("driver_mismatch", found, needed, remedy)
    if status == _NO_DEVICE and not facts.driver and not facts.jetpack:
        if facts.nvidia_hardware is False:
            return replace(_no_gpu(facts), found="this machine has NVIDIA's driver but no NVIDIA GPU")
        remedy = "sudo modprobe nvidia; if Secure Boot refuses it, enrol the driver's key"
        return Problem("driver_not_loaded", found, needed="the nvidia kernel module", remedy=remedy)
    remedy = "reboot; CUDA often fails like this after a suspend"
    return Problem("driver_broken", found, needed="a working driver", remedy=remedy)


def _check_driver_version(facts: Facts) -> Problem | None:
    driver = f"driver {facts.driver}".strip()
    found = f"{driver} supports CUDA up to {facts.driver_cuda}"
    newest_cuda = parse_version(facts.driver_cuda)
    if newest_cuda < (12,):
        needed = f"driver {_FIRST_DRIVER[12]} or later, for CUDA 12"
        return Problem("driver_too_old", found, needed, remedy=install_driver(facts))
    if facts.cupy_cuda == 13 and newest_cuda < (13,):
        return Problem(
            "wheel_newer_than_driver",
            found=f"{found}, but {facts.cupy[0]} is for CUDA 13",
            needed=f"CUDA 12 packages, or driver {_FIRST_DRIVER[13]} or later",
            remedy=install_cuda_packages(facts),
        )
    return None


def check_device(facts: Facts) -> Problem | None:
    """Judge the GPU that is asked for."""
    if facts.driver_error and _check_driver_start(facts):
        return None
    error = facts.errors.get("device")
    if not facts.gpu and not error:
        return _no_such_gpu(facts)
    if facts.capability and parse_version(facts.capability) < _MIN_CAPABILITY:
        found = f"{facts.gpu} has compute capability {facts.capability}"
        return Problem("gpu_too_old", found, needed="5.0 or more, for CUDA 12", remedy=USE_CPU)

    kind = facts.error_kinds.get("device")
    stop_others = f"stop the programs that hold it; {'tegrastats' if facts.jetpack else 'nvidia-smi'} shows its use"
    if kind is ErrorKind.OUT_OF_MEMORY or (facts.free_mib is not None and facts.free_mib < _MIN_FREE_MIB):
        return Problem(
            "gpu_memory_full",
            found=f"{facts.gpu} has {facts.free_mib or 0} MiB of memory free",
            needed=f"{_MIN_FREE_MIB} MiB, and room for the model",
            remedy=stop_others,
        )
    if error:
        return Problem(
            "gpu_unusable",
            found=f"{facts.device} cannot be opened: {error}",
            needed="a CUDA context",
            remedy=stop_others if kind is ErrorKind.DEVICE_BUSY else "reboot",
        )
    return None


def _no_such_gpu(facts: Facts) -> Problem:
    found = f"there is no {facts.device}: CUDA sees {facts.gpu_count} {'GPU' if facts.gpu_count == 1 else 'GPUs'}"
    if not facts.gpu_count and facts.visible_devices is not None:
        found += f", since CUDA_VISIBLE_DEVICES is {facts.visible_devices!r}"
        return Problem("gpu_hidden", found, needed="a visible GPU", remedy="unset CUDA_VISIBLE_DEVICES")
    remedy = "set device to cuda:0" if facts.gpu_count else USE_CPU
    return Problem("no_such_gpu", found, needed=f"{facts.index + 1} or more", remedy=remedy)
