"""The diagnosis of machines that are written down as facts, not run."""

import shlex
from dataclasses import replace

import pytest

from jsk_dl_perception.doctor.diagnosis import judge
from jsk_dl_perception.doctor.error_kinds import ErrorKind
from jsk_dl_perception.doctor.facts import STAGES, Facts
from jsk_dl_perception.doctor.remedies import EXTRAS

PIP = "/robot/.venv/lib/python3.10/site-packages/nvidia"
TOOLKIT = "/usr/local/cuda/lib64"
BASE = {"numpy": "2.2.6", "onnx": "1.19.0", "onnxruntime": "1.23.0", "opencv-python-headless": "4.12.0"}
FRONTEND = {"nvidia-cudnn-frontend": "1.26.0"}
WHEELS = {
    12: {"cupy-cuda12x": "14.2.0", "nvidia-cuda-nvrtc-cu12": "12", "nvidia-cuda-runtime-cu12": "12"},
    13: {"cupy-cuda13x": "14.2.0", "nvidia-cuda-nvrtc": "13", "nvidia-cuda-runtime": "13"},
}
# The stages that pass on every machine with a working driver.
UP_TO_DEVICE = ["python", "cpu", "driver", "device"]
BARE = Facts(python="3.10.12", architecture="x86_64", packages=BASE, passed=["python", "cpu"])
NO_LIBCUDA = BARE.with_error(
    "driver",
    "OSError: libcuda.so.1: cannot open shared object file: No such file or directory",
    ErrorKind.LIBRARY_NOT_LOADED,
)


def pc(gpu="NVIDIA GeForce RTX 3060", capability="8.6", driver="550.144.03", driver_cuda="12.4", **more):
    found = {"nvidia_hardware": True, "gpu_count": 1, "free_mib": 7000, "total_mib": 8000, "passed": UP_TO_DEVICE}
    return replace(BARE, gpu=gpu, capability=capability, driver=driver, driver_cuda=driver_cuda, **found | more)


def libraries(cuda, cudnn, folder=PIP, cudnn_cuda=None, **packages):
    """Return the facts of CUDA and cuDNN, from pip's wheels or from the system."""
    major = int(cuda.split(".")[0])
    wheels = {**WHEELS[major], f"nvidia-cudnn-cu{major}": cudnn, **FRONTEND} if folder == PIP else {}
    return {
        "runtimes": {f"{folder}/libcudart.so.{major}": cuda},
        "nvrtc": {f"{folder}/libnvrtc.so.{major}": cuda},
        "cudnn": {f"{folder}/libcudnn.so.{cudnn}": cudnn},
        "cudnn_cuda": cudnn_cuda or cuda,
        "packages": BASE | wheels | {name.replace("_", "-"): found for name, found in packages.items()},
    }


def jetson(board, capability, l4t, cuda, cudnn, **more):
    machine = pc(board, capability, "", cuda, board=f"NVIDIA Jetson {board}", l4t=l4t, architecture="aarch64")
    return replace(machine, **libraries(cuda, cudnn, TOOLKIT) | more)


def failing(**errors):
    """Return the facts of a whole run in which these stages fail."""
    return {"errors": errors, "passed": [stage for stage in STAGES if stage not in (*errors, "ros", "model")]}


GOOD = libraries("12.9", "9.10.2")
ON_ORIN = BASE | {"cupy-cuda12x": "14.2.0"} | FRONTEND
ORIN_AT_15_W = replace(
    jetson("Orin NX", "8.7", "36.4.3", "12.6", "9.3.0", packages=ON_ORIN),
    power_mode="15W",
    present_cores="0-7",
    online_cores="0-3",
    importing="onnxruntime",
).with_error("cpu", "its process ended by signal 6 (Aborted)", ErrorKind.ABORTED)
NO_KERNEL = {"fp32": "CUDNN_STATUS_EXECUTION_FAILED", "fp16": "CUDNN_STATUS_EXECUTION_FAILED"}
CUDA12 = "pip install --upgrade 'cupy-cuda12x>=14.2,<14.3' nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12"
NO_DEVICE = {"driver_error": "CUDA_ERROR_NO_DEVICE", "gpu": "", "capability": "", "gpu_count": 0}

# The facts; each failing stage's cause; and what the first has found, needs and advises.
MACHINES = {
    "RTX 2080 Ti, CUDA 9.1, cuDNN 7.1": (
        pc("GeForce RTX 2080 Ti", "7.5", **libraries("9.1", "7.1.3", TOOLKIT, cupy_cuda91="6.7.0")),
        {"cuda": "cuda_older_than_gpu", "cudnn": "cudnn_older_than_gpu"},
        "CUDA 9.1 is older than GeForce RTX 2080 Ti (compute capability 7.5)",
        "CUDA 12.0 or later",
        f"pip uninstall -y cupy-cuda91 && python3 -m {CUDA12} 'nvidia-cudnn-cu12>=9,<10'",
    ),
    "the same with the driver of its day": (
        pc("GeForce RTX 2080 Ti", "7.5", "410.48", "10.0", **libraries("9.1", "7.1.3", TOOLKIT)),
        {"driver": "driver_too_old", "cuda": "cuda_older_than_gpu", "cudnn": "cudnn_older_than_gpu"},
        "driver 410.48 supports CUDA up to 10.0",
        "driver 525.60.13",
        "install a current NVIDIA driver",
    ),
    "GTX 1660, CUDA 10.1, cuDNN 7.0.5": (
        pc("GeForce GTX 1660", "7.5", **libraries("10.1", "7.0.5", TOOLKIT, "9.0")),
        {"cuda": "cuda_too_old", "cudnn": "cudnn_older_than_gpu"},
        "CUDA 10.1 is too old",
        "CUDA 12.0 or later",
        f"{CUDA12} 'nvidia-cudnn-cu12>=9,<10'",
    ),
    "Xavier, JetPack 4": (
        jetson("AGX Xavier", "7.2", "32.7.4", "10.2", "8.2.1"),
        {"driver": "jetpack_too_old", "cuda": "cuda_too_old", "cudnn": "cudnn_too_old"},
        "JetPack 4 (L4T 32.7.4) has CUDA 10.2",
        "JetPack 6",
        "set device to cpu: JetPack 6 does not run on this board",
    ),
    "Xavier, JetPack 5": (
        jetson("Xavier NX", "7.2", "35.4.1", "11.4", "8.6.0"),
        {"driver": "jetpack_too_old", "cuda": "cuda_too_old", "cudnn": "cudnn_too_old"},
        "JetPack 5 (L4T 35.4.1) has CUDA 11.4",
        "JetPack 6",
        "set device to cpu: JetPack 6 does not run on this board",
    ),
    "Orin, JetPack 5": (
        jetson("AGX Orin", "8.7", "35.4.1", "11.4", "8.6.0"),
        {"driver": "jetpack_too_old", "cuda": "cuda_too_old", "cudnn": "cudnn_too_old"},
        "JetPack 5",
        "JetPack 6",
        "flash JetPack 6.1",
    ),
    "Orin, JetPack 6.0": (
        jetson("AGX Orin", "8.7", "36.3.0", "12.2", "8.9.4", packages=ON_ORIN),
        {"cudnn": "cudnn_too_old"},
        "cuDNN 8.9.4",
        "cuDNN 9.0",
        "upgrade to JetPack 6.1",
    ),
    "Orin, JetPack 6, a pip cuDNN": (
        replace(
            jetson("Orin Nano", "8.7", "36.4.3", "12.6", "9.3.0", **failing(**NO_KERNEL)),
            cudnn={f"{PIP}/cudnn/lib/libcudnn.so.9": "9.19.0"},
            packages=ON_ORIN | {"nvidia-cudnn-cu12": "9.19.0"},
        ),
        {"cudnn": "pip_cudnn_on_jetson", "fp32": "fp32_failed", "fp16": "fp16_failed"},
        f"pip's cuDNN 9.19.0 at {PIP}/cudnn/lib/libcudnn.so.9 hides the board's",
        "JetPack's own cuDNN",
        "use JetPack's own CUDA and cuDNN: sudo apt install nvidia-jetpack && python3 -m pip uninstall -y"
        " nvidia-cudnn-cu12 && python3 -m pip install --upgrade 'cupy-cuda12x>=14.2,<14.3' 'nvidia-cudnn-frontend",
    ),
    "GTX 1080, cuDNN 9.19": (
        pc("GeForce GTX 1080", "6.1", "580.95.05", "13.0", **libraries("12.9", "9.19.0"), **failing(**NO_KERNEL)),
        {"cudnn": "cudnn_dropped_gpu", "fp32": "fp32_failed", "fp16": "fp16_failed"},
        "cuDNN 9.19.0 has dropped GeForce GTX 1080 (compute capability 6.1)",
        "cuDNN 9.0 to 9.10",
        f"{CUDA12} 'nvidia-cudnn-cu12>=9,<9.11'",
    ),
    "GTX 1080, CUDA 13": (
        pc("GeForce GTX 1080", "6.1", "580.95.05", "13.0", **libraries("13.0", "9.19.0")),
        {"cuda": "cuda_dropped_gpu", "cudnn": "cudnn_dropped_gpu"},
        "CUDA 13 has dropped",
        "CUDA 12",
        f"{CUDA12} 'nvidia-cudnn-cu12>=9,<9.11'",
    ),
    "a 12.0 GPU, CUDA 12.4": (
        pc("GeForce RTX 5090", "12.0", "570.133.07", "12.8", **libraries("12.4", "9.1.0")),
        {"cuda": "cuda_older_than_gpu", "cudnn": "cudnn_older_than_gpu"},
        "CUDA 12.4 is older than GeForce RTX 5090 (compute capability 12.0)",
        "CUDA 12.8 or later",
        f"packages: python3 -m {CUDA12}",
    ),
    "a CUDA 13 wheel, driver 535": (
        pc(
            driver="535.183.01",
            driver_cuda="12.2",
            **libraries("13.0", "9.19.0"),
            errors={"cuda": "InsufficientDriver"},
        ),
        {"driver": "wheel_newer_than_driver", "cuda": "cupy_broken"},
        "driver 535.183.01 supports CUDA up to 12.2, but cupy-cuda13x is for CUDA 13",
        "driver 580.65.06",
        f"uninstall -y cupy-cuda13x nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cudnn-cu13 && python3 -m {CUDA12}",
    ),
    "two CuPy wheels": (
        pc(**libraries("12.9", "9.10.2", cupy_cuda11x="13.6.0")),
        {"cuda": "two_cupy_wheels"},
        "cupy-cuda11x and cupy-cuda12x",
        "one CuPy",
        f"pip uninstall -y cupy-cuda11x cupy-cuda12x && python3 -m {CUDA12}",
    ),
    "two CUDA runtimes from pip": (
        replace(
            pc(driver_cuda="13.0", **libraries("12.9", "9.10.2", nvidia_cuda_runtime="13.0.96")),
            runtimes={**GOOD["runtimes"], f"{PIP}/cu13/lib/libcudart.so.13": "13.0"},
        ),
        {"cuda": "two_cuda_runtimes"},
        f"12.9 at {PIP}/libcudart.so.12 and 13.0 at {PIP}/cu13/lib/libcudart.so.13",
        "CUDA 12 alone",
        "pip uninstall -y nvidia-cuda-runtime &&",
    ),
    "two CUDA runtimes, one the system's": (
        replace(
            pc(driver_cuda="13.0", library_path=["/opt/ros/jazzy/lib", TOOLKIT], **libraries("13.0", "9.19.0")),
            runtimes={f"{PIP}/libcudart.so.13": "13.0", f"{TOOLKIT}/libcudart.so.12": "12.4"},
        ),
        {"cuda": "two_cuda_runtimes"},
        "two CUDA runtimes",
        "CUDA 13 alone",
        f"take {TOOLKIT} out of LD_LIBRARY_PATH",
    ),
    "a container with no GPU passed in": (
        replace(NO_LIBCUDA, container=True, nvidia_hardware=True, packages=GOOD["packages"]),
        {"driver": "gpu_not_passed_in"},
        "this container has been given no GPU",
        "the host's GPU",
        "--gpus all",
    ),
    "such a container on a Jetson": (
        replace(NO_LIBCUDA, container=True, nvidia_hardware=True, l4t="36.4.0"),
        {"driver": "gpu_not_passed_in"},
        "no GPU",
        "the host's GPU",
        "--runtime nvidia",
    ),
    "arm64 with no CUDA": (
        replace(NO_LIBCUDA, architecture="aarch64", nvidia_hardware=False),
        {"driver": "no_gpu"},
        "this aarch64 machine has no NVIDIA GPU",
        "an NVIDIA GPU",
        "set device to cpu; nothing needs to be installed",
    ),
    "ONNX Runtime dying on import": (
        replace(
            BARE,
            device="cpu",
            architecture="aarch64",
            packages=BASE | {"onnxruntime": "1.21.0"},
            importing="onnxruntime",
            passed=["python"],
            errors={"cpu": "its process ended by signal 4 (Illegal instruction)"},
            error_kinds={"cpu": ErrorKind.ILLEGAL_INSTRUCTION},
        ),
        {"cpu": "onnxruntime_illegal_instruction"},
        "onnxruntime 1.21.0 fails: its process ended by signal 4",
        "a build for this aarch64 processor",
        "pip install --upgrade 'onnxruntime!=1.21.0'",
    ),
    "an Orin with cores offline, on which ONNX Runtime aborts": (
        replace(ORIN_AT_15_W, device="cpu", passed=["python"]),
        {"cpu": "onnxruntime_offline_cores"},
        "only cores 0-3 of 0-7 are online in power mode 15W (nvpmodel), and onnxruntime 1.23.0 fails",
        "all cores online",
        "sudo nvpmodel -m 0",
    ),
    "another board with cores offline": (
        replace(ORIN_AT_15_W, device="cpu", passed=["python"], board="", l4t="", power_mode=""),
        {"cpu": "onnxruntime_offline_cores"},
        "only cores 0-3 of 0-7 are online, and",
        "all cores online",
        "sudo chcpu --enable 0-7",
    ),
    "ONNX Runtime aborting with all cores online": (
        replace(ORIN_AT_15_W, device="cpu", passed=["python"], online_cores="0-7"),
        {"cpu": "cpu_runtime_broken"},
        "signal 6",
        "one working onnxruntime",
        "pip uninstall -y onnxruntime",
    ),
    "a Jetson container with CUDA's runtime only": (
        jetson("Orin Nano", "8.7", "36.4.3", "12.6", "9.3.0", packages=ON_ORIN, container=True, has_cuda_headers=False),
        {"cuda": "no_cuda_headers"},
        "without its headers",
        "cuda_runtime.h",
        "sudo apt install cuda-cudart-dev-12-6",
    ),
    "CuPy 14.3": (
        pc(**libraries("12.9", "9.10.2", cupy_cuda12x="14.3.0")),
        {"cuda": "cupy_untested"},
        "CuPy is 14.3.0",
        "CuPy 14.2",
        CUDA12,
    ),
    "PyTorch for CUDA 13 beside the cuda12 extra": (
        pc(**libraries("12.9", "9.24.0", cudnn_cuda="13.0", torch="2.14.1", nvidia_cudnn_cu13="9.24.0")),
        {"cudnn": "cudnn_for_other_cuda"},
        "cuDNN 9.24.0 is built for CUDA 13.0",
        "the same CUDA",
        "<1.27' 'torch<2.11'",
    ),
    "two OpenCVs": (
        replace(BARE, device="cpu", packages=BASE | {"opencv-python": "4.5"}, importing="cv2", errors={"cpu": "libGL"}),
        {"cpu": "cpu_runtime_broken"},
        "libGL",
        "one working opencv-python-headless",
        "uninstall -y opencv-python-headless opencv-python && python3 -m pip install --upgrade opencv-python-headless",
    ),
    "ROS without vision_msgs": (
        replace(
            BARE,
            device="cpu",
            ros="jazzy",
            errors={"ros": "ModuleNotFoundError: No module named 'vision_msgs'"},
            missing_ros_module="vision_msgs",
        ),
        {"ros": "ros_package_missing"},
        "ROS jazzy is sourced",
        "vision_msgs",
        "sudo apt install ros-jazzy-vision-msgs",
    ),
    "a GPU with no driver": (
        replace(NO_LIBCUDA, nvidia_hardware=True),
        {"driver": "no_driver"},
        "no NVIDIA driver",
        "525.60.13",
        "ubuntu-drivers install",
    ),
    "a driver that was updated while it ran": (
        pc(**NO_DEVICE | {"driver_error": "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}),
        {"driver": "driver_mismatch"},
        "MISMATCH",
        "550.144.03",
        "reboot",
    ),
    "a user outside the video group": (
        pc(device_files={"/dev/nvmap": False}, **NO_DEVICE),
        {"driver": "no_permission"},
        "CUDA_ERROR_NO_DEVICE",
        "/dev/nvmap",
        "usermod -aG video",
    ),
    "CUDA_VISIBLE_DEVICES empty": (
        pc(visible_devices="", **NO_DEVICE),
        {"device": "gpu_hidden"},
        "CUDA_VISIBLE_DEVICES is ''",
        "a visible GPU",
        "unset CUDA_VISIBLE_DEVICES",
    ),
    "a full GPU": (pc(free_mib=90, **GOOD), {"device": "gpu_memory_full"}, "90 MiB", "200 MiB", "nvidia-smi"),
    "no CuPy": (
        pc(driver_cuda="13.0"),
        {"cuda": "no_cupy", "cudnn": "no_cudnn"},
        "CuPy is not installed",
        "CuPy 14",
        "'cupy-cuda13x>=14.2,<14.3'",
    ),
    "a cuDNN for another CUDA": (
        pc(**libraries("12.9", "9.19.0", cudnn_cuda="13.1")),
        {"cudnn": "cudnn_for_other_cuda"},
        "built for CUDA 13.1, but the runtime is 12.9",
        "the same CUDA",
        "nvidia-cudnn-cu12",
    ),
    "parts of two cuDNNs": (
        pc(libraries=["/opt/old/libcudnn_graph.so.9"], library_path=["/opt/old"], **GOOD),
        {"cudnn": "two_cudnns"},
        f"/opt/old and {PIP}",
        "one cuDNN",
        "take /opt/old out of LD_LIBRARY_PATH",
    ),
    "FP16 alone is broken": (
        pc(**GOOD, **failing(fp16="the model's output is not finite")),
        {"fp16": "fp16_failed"},
        "not finite",
        "the CPU's result",
        "set precision to fp32",
    ),
    "a GPU that computes wrong values": (
        pc(**GOOD, **failing(kernel="it is off by 50%"), error_kinds={"kernel": ErrorKind.WRONG_VALUES}),
        {"kernel": "kernel_failed"},
        "it is off by 50%",
        "the CPU's result",
        "have the GPU tested",
    ),
    "a GPU that another program holds alone": (
        pc(**GOOD).with_error("device", "CUDA_ERROR_DEVICE_UNAVAILABLE", ErrorKind.DEVICE_BUSY),
        {"device": "gpu_unusable"},
        "cuda:0 cannot be opened",
        "a CUDA context",
        "stop the programs that hold it",
    ),
    "a model that does not fit": (
        pc(
            **GOOD,
            **failing(),
            model="m.onnx",
            model_rung="cpu",
            model_failures={"cuda-fp32": "no room"},
            error_kinds={"model": ErrorKind.OUT_OF_MEMORY},
        ),
        {"model": "model_too_large"},
        "on cuda-fp32, no room",
        "room on the GPU",
        "use a smaller model",
    ),
}


@pytest.mark.parametrize(("facts", "causes", "found", "needed", "remedy"), MACHINES.values(), ids=MACHINES)
def test_a_machine_gets_its_cause_and_remedy(facts, causes, found, needed, remedy):
    failures = judge(facts).failures
    assert [(failure.stage, failure.problem.cause) for failure in failures] == list(causes.items())
    problem = failures[0].problem
    assert found in problem.found and needed in problem.needed and remedy in problem.remedy
    if facts.l4t:
        assert not any("nvidia-c" in word for word in problem.remedy.partition("--upgrade")[2].split()[:-1])


@pytest.mark.parametrize(
    ("facts", "backend"),
    [
        (pc(**GOOD), "cudnn-fp16"),
        (pc("GeForce GTX 1080", "6.1", **GOOD), "cudnn-fp32"),
        (pc("GeForce RTX 5090", "12.0", "580.95.05", "13.0", **libraries("13.0", "9.19.0")), "cudnn-fp16"),
        (jetson("Orin Nano", "8.7", "36.4.3", "12.6", "9.3.0", packages=ON_ORIN), "cudnn-fp16"),
    ],
)
def test_a_working_machine_has_no_problem(facts, backend):
    diagnosis = judge(replace(facts, **failing()))
    assert diagnosis.backend == backend
    assert [finding.problem for finding in diagnosis.findings if finding.problem] == []


def test_the_backend_is_the_best_that_passed():
    names = "GTX 1080, cuDNN 9.19", "FP16 alone is broken", "arm64 with no CUDA", "ONNX Runtime dying on import"
    assert [judge(MACHINES[name][0]).backend for name in names] == ["cuda-fp32", "cudnn-fp32", "cpu", None]


def test_libraries_that_are_seen_to_work_get_only_a_warning():
    diagnosis = judge(replace(MACHINES["two CuPy wheels"][0], **failing()))
    assert diagnosis.failures == []
    assert [each.stage for each in diagnosis.findings if each.status == "warning"] == ["cuda"]


def test_the_gpu_is_tested_and_used_though_onnx_runtime_aborts():
    facts = replace(ORIN_AT_15_W, **failing(cpu=ORIN_AT_15_W.errors["cpu"]))
    assert facts.can_run("fp16")
    assert judge(facts).backend == "cudnn-fp16"
    assert not replace(facts, importing="cv2").can_run("fp16")


@pytest.mark.parametrize(
    ("packages", "errors", "cause", "remedy"),
    [
        ({"setuptools": "80.9.0", "packaging": "21.3"}, {}, "colcon_broken", "'packaging>=24.2' 'setuptools<80'"),
        ({"torch": "2.10.0", "matplotlib": "3.5.1"}, {}, "matplotlib_too_old", "'matplotlib>=3.8.4'"),
        ({}, {"cv_bridge": "_ARRAY_API not found"}, "cv_bridge_broken", "--upgrade 'numpy<2'"),
        (WHEELS[12], {"cv_bridge": "_ARRAY_API not found"}, "cv_bridge_broken", "is not activated"),
    ],
)
def test_a_system_package_that_pip_has_broken_gets_a_warning(packages, errors, cause, remedy):
    diagnosis = judge(replace(BARE, device="cpu", packages=BASE | packages, errors=errors))
    (finding,) = (finding for finding in diagnosis.findings if finding.problem)
    assert (finding.status, finding.problem.cause, diagnosis.backend) == ("warning", cause, "cpu")
    assert remedy in finding.problem.remedy


def test_humbles_own_packages_get_no_warning():
    packages = {"numpy": "1.24.4", "setuptools": "59.6.0", "packaging": "21.3", "matplotlib": "3.5.1", "torch": "2.8.0"}
    diagnosis = judge(replace(BARE, device="cpu", packages=BASE | packages))
    assert not any(finding.problem for finding in diagnosis.findings)


def test_a_remedy_can_be_pasted_into_a_shell():
    facts = replace(MACHINES["no CuPy"][0], executable="/my robot/bin/python")
    command = judge(facts).failures[0].problem.remedy.partition(": ")[2]
    assert shlex.split(command) == ["/my robot/bin/python", "-m", "pip", "install", "--upgrade", *EXTRAS["cuda13"]]
