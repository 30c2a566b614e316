"""Package metadata. It is not in pyproject.toml because Humble's setuptools 59 cannot read it there."""

from glob import glob
from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "jsk_dl_perception"
HERE = Path(__file__).parent
MANIFEST = ElementTree.parse(HERE / "package.xml")
# These have been run on a GPU. Later ones pull in CUDA 13 packages, which break a CUDA 12 stack.
FRONTEND = "nvidia-cudnn-frontend>=1.19,<1.27"
EVALUATION = ["av>=12", "jinja2>=3", "lz4", "mcap>=1.2", "pycocotools>=2.0.7", "rosbags>=0.11,<0.12", "zstandard"]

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
        # 1.21.0 dies with an illegal instruction on a Raspberry Pi 4.
        "onnxruntime>=1.18,!=1.21.0",
        "opencv-python-headless>=4.5",
        "pillow>=8",
        "protobuf>=4.22",
        "pyyaml",
        "rich",
        "safetensors",
    ],
    extras_require={
        "cuda12": [
            "cupy-cuda12x>=14,<15",
            "nvidia-cuda-nvrtc-cu12",
            "nvidia-cuda-runtime-cu12",
            "nvidia-cudnn-cu12>=9,<10",
            FRONTEND,
        ],
        "cuda13": [
            "cupy-cuda13x>=14,<15",
            "nvidia-cuda-nvrtc>=13,<14",
            "nvidia-cuda-runtime>=13,<14",
            "nvidia-cudnn-cu13>=9,<10",
            FRONTEND,
        ],
        # JetPack 6 has its own CUDA 12 and cuDNN, which pip's builds would hide.
        "jetson": ["cupy-cuda12x>=14,<15", FRONTEND],
        "eval": EVALUATION,
        "cluster": [*EVALUATION, "distributed>=2024.8"],
        # Before 0.8, safetensors copies every array while it writes a checkpoint.
        "train": [*EVALUATION, "matplotlib>=3.5", "safetensors>=0.8", "torch>=2.4"],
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
