"""The kernels that `jsk-dl bench --tune` has found fastest for one network on one kind of GPU, and their file."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jsk_dl_perception.engines.cuda.compiler.plan import ConvolutionSpec
from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text
from jsk_dl_perception.models.catalog import cache_folder
from jsk_dl_perception.models.model import Model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tuning:
    """Choices that replace the rules of hardware.py. The rules still decide for a layer that is not listed."""

    #: Whether cuDNN runs a layer, by `product_name`. It rounds differently, so this holds for batches of every size.
    on_cudnn: Mapping[str, bool] = field(default_factory=dict)
    #: The kernel of a layer's tile for 1, 2 and more frames, by `layer_name`. Tiles never change a result.
    tiles: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: For the log: where the choices are from, or why a file was not used.
    note: str = ""

    def encode(self) -> bytes:
        """Return the content of its file."""
        fields = {"format_version": FORMAT_VERSION, "on_cudnn": self.on_cudnn, "tiles": self.tiles}
        return json.dumps(fields, indent=1).encode() + b"\n"


class TuningResult(NamedTuple):
    """Where a tuning was stored, and the network's times without it and with it: for one frame, and for a batch."""

    file: str
    batch_size: int
    default_ms: float
    tuned_ms: float
    default_batch_ms: float
    tuned_batch_ms: float


def product_name(pixels: int, sum_length: int, filters: int) -> str:
    """Return the name of a convolution's shape as a matrix product, with its channels padded."""
    return f"{pixels}x{sum_length}x{filters}"


def layer_name(spec: ConvolutionSpec) -> str:
    """Return a name for all that decides which tile is the fastest."""
    shapes = ("x".join(map(str, shape)) for shape in (spec.input, spec.output, spec.kernel_size))
    return "{} of {} to {} by {}".format(spec.images, *shapes) + (", direct" if spec.is_direct else "")


def tuning_path(gpu_name: str, backend_name: str, model: Model, canvas_size: tuple[int, int]) -> Path:
    """Return where a tuning is stored. Models that differ only in their weights' values share it."""
    kernel_shapes = {tuple(tensor.dims) for tensor in model.graph.graph.initializer if len(tensor.dims) == 4}
    network = hashlib.sha256(json.dumps(sorted(kernel_shapes)).encode()).hexdigest()[:12]
    width, height = canvas_size
    folder = cache_folder().with_name("tuning") / re.sub(r"\W+", "-", gpu_name)
    return folder / f"{network}-{width}x{height}-{backend_name}.json"


def read_tuning(path: Path) -> Tuning:
    """Return the tuning in a file. Without a usable file it is empty, since a robot is better slower than stopped."""
    try:
        return _decode(read_text(path), f"tuned by {path}") if path.exists() else Tuning()
    except (InputError, OSError, RecursionError, ValueError) as error:
        return Tuning(note=f"not tuned, since {path} cannot be used ({error}); run jsk-dl bench --tune again")


def _decode(text: str, note: str) -> Tuning:
    match json.loads(text):
        case {"format_version": version} if version != FORMAT_VERSION:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}")
        case {"format_version": _, "on_cudnn": dict(on_cudnn), "tiles": dict(tiles)}:
            has_flags = all(isinstance(flag, bool) for flag in on_cudnn.values())
            if has_flags and all(isinstance(kernels, list) for kernels in tiles.values()):
                return Tuning(on_cudnn, tiles, note)
    raise ValueError("it is not a tuning")
