"""Run in a robot's Python: import and use what each argument stands for. Prints NumPy's version."""

import ctypes
import io
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np


def cv_bridge():
    pixel = SimpleNamespace(width=1, height=1, step=3, encoding="rgb8", is_bigendian=0, data=bytes([1, 2, 3]))
    assert import_module("cv_bridge").CvBridge().imgmsg_to_cv2(pixel, "bgr8").tolist() == [[[3, 2, 1]]]


def opencv():
    assert import_module("cv2").flip(np.uint8([[1, 2]]), 1).tolist() == [[2, 1]]


def matplotlib():
    figure = import_module("matplotlib.figure").Figure()
    figure.subplots().plot(np.arange(3))
    figure.savefig(io.BytesIO(), format="png")


def base():
    import_module("onnxruntime")
    import_module("jsk_dl_perception.tracking.tracker")
    from jsk_dl_perception.doctor.self_test import check_convolution
    from jsk_dl_perception.engines.backends import CPU
    from jsk_dl_perception.engines.cpu import CpuEngine

    check_convolution(CpuEngine(), CPU)


def cuda(major):
    """Load the libraries as the engine does, which needs no GPU. All must be for one CUDA."""
    import_module("jsk_dl_perception.engines.cuda.runtime.engine")
    from cupy.cuda import nvrtc

    from jsk_dl_perception.engines.cuda.runtime.libraries import import_frontend, preload

    assert import_frontend().backend_version() >= 90000
    assert nvrtc.getVersion()[0] == major
    assert f"libcudart.so.{major}" in preload("cudart")
    assert ctypes.CDLL(preload("cudnn")).cudnnGetCudartVersion() // 1000 == major


def jetson():
    """CUDA itself would come from JetPack."""
    import_module("jsk_dl_perception.engines.cuda.runtime.engine")


def evaluation():
    for name in ("av", "jinja2", "lz4.frame", "mcap.reader", "pycocotools.cocoeval", "rosbags.rosbag2", "zstandard"):
        import_module(name)
    assert {"h264", "hevc"} <= sys.modules["av"].codecs_available
    import_module("jsk_dl_perception.cli.eval")
    tracks = import_module("jsk_dl_perception.metrics.tracks")
    rows = tracks.TrackRows(np.arange(2), np.ones(2, int), np.float64([[0, 0, 9, 9]] * 2))
    assert tracks.score_tracks(rows, rows).hota == 1


def cluster():
    evaluation()
    import_module("distributed")


def train():
    evaluation()
    matplotlib()
    torch = import_module("torch")
    assert torch.from_numpy(np.ones(2)).sum().numpy() == 2
    # This fails if another package has overwritten PyTorch's cuDNN.
    assert torch.backends.cudnn.version() >= 90000
    import_module("jsk_dl_perception.training.loop")


def text():
    import tokenizers

    assert "BPE" in tokenizers.Tokenizer.from_str('{"model": {"type": "BPE", "vocab": {}, "merges": []}}').to_str()


def demo():
    assert import_module("skimage.data").astronaut().shape == (512, 512, 3)


USES = {
    "cv_bridge": cv_bridge,
    "opencv": opencv,
    "matplotlib": matplotlib,
    "base": base,
    "cpu": cv_bridge,
    "cuda12": lambda: cuda(12),
    "cuda13": lambda: cuda(13),
    "jetson": jetson,
    "eval": evaluation,
    "cluster": cluster,
    "train": train,
    "text": text,
    "demo": demo,
}

if __name__ == "__main__":
    for argument in sys.argv[1:]:
        USES[argument]()
    print(np.__version__)
