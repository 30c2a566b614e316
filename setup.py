"""Package metadata. It is not in pyproject.toml because Humble's setuptools 59 cannot read it there."""

import site
from glob import glob
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "jsk_dl_perception"
HERE = Path(__file__).parent
MANIFEST = ElementTree.parse(HERE / "package.xml")
# Only these have been run on a GPU. Later frontends pull in CUDA 13 packages, which break a CUDA 12 stack.
CUPY_VERSIONS = ">=14.2,<14.3"
FRONTEND = "nvidia-cudnn-frontend>=1.19,<1.27"
# PyPI's later PyTorch is built for CUDA 13, and its cuDNN overwrites the files of CUDA 12's.
TORCH_FOR_CUDA_12 = "torch<2.11"
# An empty package, on which those builds depend. It keeps them out of an install that names both extras at once.
NO_CUDA_13 = "cuda-toolkit<13"
EVALUATION = [
    # Before 16, PyAV gives smeared H.265 frames after a lost packet, with no error.
    "av>=16",
    "jinja2>=3",
    "lz4",
    "mcap>=1.2",
    # For HOTA, IDF1 and MOTA. TrackEval itself would bring NumPy 2 and a second OpenCV.
    "motrics>=0.3,<0.4",
    "pycocotools>=2.0.7",
    "rosbags>=0.11,<0.12",
    "zstandard",
]


def installed(name: str) -> str:
    """Return the version of a package in the environment that pip installs into, or nothing."""
    # pip takes these folders off sys.path while it builds.
    return next((package.version for package in distributions(name=name, path=site.getsitepackages())), "")


# pip considers only what one command asks for, and breaks anything else that is installed. These lists name the rest.
keep_numpy = []
if installed("numpy").startswith("1."):
    # ROS's binaries are built for NumPy 1, which later releases of these would replace.
    keep_numpy += ["ml-dtypes<0.6", "opencv-python-headless<4.12"]
    if installed("scipy"):
        # apt's SciPy works only with NumPy 1, so pip must keep both or replace both.
        keep_numpy += ["scipy"]
keep_cuda_12 = [TORCH_FOR_CUDA_12] if installed("cupy-cuda12x") and not installed("torch") else []
replace_torch = [TORCH_FOR_CUDA_12] if installed("torch") and installed("nvidia-cudnn-cu13") else []

setup(
    name=NAME,
    version=MANIFEST.findtext("version"),
    description=MANIFEST.findtext("description"),
    maintainer=MANIFEST.findtext("maintainer"),
    license=MANIFEST.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={
        NAME: ["py.typed"],
        f"{NAME}.engines.cuda": ["kernels/*"],
        f"{NAME}.evaluation.report": ["templates/*"],
        f"{NAME}.models": ["*.yaml"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/config", glob("config/*.*")),
        (f"share/{NAME}/config/pipelines", glob("config/pipelines/*.yaml")),
    ],
    zip_safe=False,
    install_requires=[
        "lap>=0.5.12",
        "numpy",
        "onnx>=1.16",
        # 1.18.0 fails under NumPy 2, and 1.21.0 dies with an illegal instruction on a Raspberry Pi 4.
        "onnxruntime>=1.19,!=1.21.0",
        "opencv-python-headless>=4.5",
        "pillow>=8",
        "protobuf>=4.22",
        "pyyaml",
        "rich",
        "safetensors",
        *keep_numpy,
    ],
    extras_require={
        # Humble's own 1.21.5 is too old for ONNX Runtime, and its SciPy needs one before 1.25.
        "cpu": ["numpy<2; python_version < '3.13'", "numpy<1.25; python_version < '3.11'"],
        "cuda12": [
            f"cupy-cuda12x{CUPY_VERSIONS}",
            "nvidia-cuda-nvrtc-cu12",
            "nvidia-cuda-runtime-cu12",
            "nvidia-cudnn-cu12>=9,<10",
            FRONTEND,
            NO_CUDA_13,
            *replace_torch,
        ],
        "cuda13": [
            f"cupy-cuda13x{CUPY_VERSIONS}",
            "nvidia-cuda-nvrtc>=13,<14",
            "nvidia-cuda-runtime>=13,<14",
            "nvidia-cudnn-cu13>=9,<10",
            FRONTEND,
        ],
        # JetPack 6 has its own CUDA 12 and cuDNN, which pip's builds would hide.
        "jetson": [f"cupy-cuda12x{CUPY_VERSIONS}", FRONTEND, NO_CUDA_13, *replace_torch],
        "eval": EVALUATION,
        "cluster": [*EVALUATION, "distributed>=2024.8"],
        "train": [
            *EVALUATION,
            # Earlier ones, such as apt's, fail under NumPy 2.
            "matplotlib>=3.8.4",
            # Before 0.8, safetensors copies every array while it writes a checkpoint.
            "safetensors>=0.8",
            "torch>=2.4",
            # PyTorch upgrades setuptools. colcon needs one before 80, and that fails with Humble's `packaging`.
            "setuptools<80",
            "packaging>=24.2",
            *keep_cuda_12,
        ],
        # For the prompts of OWL-ViT.
        "text": ["tokenizers>=0.20,<2"],
        "demo": ["scikit-image"],
    },
    entry_points={
        "console_scripts": [
            f"jsk-dl = {NAME}.cli.main:main",
            f"train_ssd.py = {NAME}.cli.train_ssd:main",
            f"detector = {NAME}.ros.detector.main:detector",
            f"ssd_object_detector = {NAME}.ros.detector.main:ssd_object_detector",
            f"yolo_object_detector = {NAME}.ros.detector.main:yolo_object_detector",
            f"demo_camera = {NAME}.ros.tools.demo_camera:main",
            f"player = {NAME}.ros.tools.player:main",
        ]
    },
)
