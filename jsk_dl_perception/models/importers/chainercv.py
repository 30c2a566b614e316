"""The importer for ChainerCV's SSD300 and SSD512. A snapshot holds only weights, so the network is written here."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError, one_line
from jsk_dl_perception.graph.builder import Builder
from jsk_dl_perception.models.descriptor import Descriptor, InputSpec, settle
from jsk_dl_perception.models.importers.building_blocks import (
    FeatureMap,
    Priors,
    decode_offsets,
    grid_priors,
    pooled_sides,
    squared_length,
)
from jsk_dl_perception.models.model import Model, finish_graph, make_canvas, normalise

# Float arrays from an .npz file. Each header is checked before its data is read, and nothing is ever unpickled.


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # zipfile, zlib and NumPy's header reader raise a dozen kinds of error for a damaged archive.
    except Exception as error:
        raise InputError(f"it is cut off or no .npz file ({one_line(error)}); copy it again") from None


class Npz:
    """An open archive."""

    def __init__(self, file: IO[bytes]) -> None:
        with _naming_damage():
            self._archive = zipfile.ZipFile(file)
        self.names = {name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy")}

    def shape(self, name: str) -> tuple[int, ...]:
        """An array's shape."""
        with self._open(name) as (_, shape, _, _):
            return shape

    def read(self, name: str, *expected: int) -> NDArray[np.float32]:
        """An array that must have this shape."""
        with self._open(name) as (member, shape, by_columns, dtype):
            if shape != expected:
                raise InputError(f"its array {name} has the shape {list(shape)}, not {list(expected)}")
            values = np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype)
            return values.reshape(shape, order="F" if by_columns else "C").astype(np.float32, copy=False)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        if name not in self.names:
            raise InputError(f"it has no array {name}")
        with _naming_damage(), self._archive.open(f"{name}.npy") as member:
            if npy.read_magic(member) != (1, 0):
                raise ValueError(f"{name} is not in version 1 of the format")
            shape, by_columns, dtype = npy.read_array_header_1_0(member)
            if dtype.kind != "f":
                raise InputError(f"its array {name} holds {dtype}, not floats; pickled objects are never loaded")
            yield member, shape, by_columns, dtype


_FIRST = "extractor/conv1_1/W"
_ASSUMED = InputSpec(mean=(123, 117, 104))
_VARIANCES = np.array([[0.1, 0.1, 0.2, 0.2]])
# More would not fit into one ONNX graph.
_MOST_COLUMNS = 2500


@dataclass(frozen=True)
class _Variant:
    side: int
    # The second convolution of each block after VGG: filters, kernel, stride and padding.
    extras: tuple[tuple[int, int, int, int], ...]
    # For each map that is searched: the distance of its cells, its priors' size, and their widest aspect ratio.
    steps: tuple[int, ...]
    sizes: tuple[float, ...]
    widest: tuple[int, ...]


_SSD300 = _Variant(
    300,
    ((512, 3, 2, 1), (256, 3, 2, 1), (256, 3, 1, 0), (256, 3, 1, 0)),
    (8, 16, 32, 64, 100, 300),
    (30, 60, 111, 162, 213, 264, 315),
    (2, 3, 3, 3, 2, 2),
)
_SSD512 = _Variant(
    512,
    ((512, 3, 2, 1), (256, 3, 2, 1), (256, 3, 2, 1), (256, 3, 2, 1), (256, 4, 1, 1)),
    (8, 16, 32, 64, 128, 256, 512),
    (35.84, 76.8, 153.6, 230.4, 307.2, 384.0, 460.8, 537.6),
    (2, 3, 3, 3, 3, 2, 2),
)


class _Ssd:
    def __init__(self, archive: Npz, prefix: str) -> None:
        self.builder = Builder()
        self._op = self.builder.op
        self._archive = archive
        self._prefix = prefix

    def _conv(
        self, x: FeatureMap, name: str, filters: int, size: int = 3, stride: int = 1, pad: int = 1, gap: int = 1
    ) -> FeatureMap:
        weights = self._archive.read(f"{self._prefix}{name}/W", filters, x.channels, size, size)
        bias = self._archive.read(f"{self._prefix}{name}/b", filters)
        tensor = self._op("Conv", x.tensor, weights, bias, strides=[stride] * 2, pads=[pad] * 4, dilations=[gap] * 2)
        return FeatureMap(
            tensor, (1, filters, *((side + 2 * pad - gap * (size - 1) - 1) // stride + 1 for side in x.spatial_shape))
        )

    def _layer(self, x: FeatureMap, name: str, *geometry: int) -> FeatureMap:
        x = self._conv(x, f"extractor/conv{name}", *geometry)
        return FeatureMap(self._op("Relu", x.tensor), x.shape)

    def _pool(self, x: FeatureMap, size: int, stride: int, pad: int) -> FeatureMap:
        sides, far = pooled_sides(x, [size] * 2, [stride] * 2, [pad] * 2)
        tensor = self._op("MaxPool", x.tensor, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad, pad, *far])
        return FeatureMap(tensor, (1, x.channels, *sides))

    def features(self, x: FeatureMap, variant: _Variant) -> list[FeatureMap]:
        found = []
        for block, filters in enumerate((64, 128, 256, 512, 512), 1):
            for index in range(2 if block < 3 else 3):
                x = self._layer(x, f"{block}_{index + 1}", filters)
            if block == 4:
                length = self._op("Add", self._op("Sqrt", squared_length(self.builder, x.tensor)), 1e-5)
                scale = self._archive.read(f"{self._prefix}extractor/norm4/scale", filters).reshape(1, -1, 1, 1)
                found.append(FeatureMap(self._op("Mul", self._op("Div", x.tensor, length), scale), x.shape))
            x = self._pool(x, 2, 2, 0) if block < 5 else self._pool(x, 3, 1, 1)
        found.append(self._layer(self._layer(x, "6", 1024, 3, 1, 6, 6), "7", 1024, 1, 1, 0))
        for block, geometry in enumerate(variant.extras, 8):
            narrow = self._layer(found[-1], f"{block}_1", geometry[0] // 2, 1, 1, 0)
            found.append(self._layer(narrow, f"{block}_2", *geometry))
        return found

    def rows(self, features: list[FeatureMap], variant: _Variant, kind: str, columns: int) -> str:
        parts = []
        for level, (x, widest) in enumerate(zip(features, variant.widest, strict=True)):
            tensor = self._conv(x, f"multibox/{kind}/{level}", 2 * widest * columns).tensor
            parts.append(self._op("Reshape", self._op("Transpose", tensor, perm=[0, 2, 3, 1]), [-1, columns]))
        return self._op("Concat", *parts, axis=0)


def _priors(features: list[FeatureMap], variant: _Variant) -> Priors:
    tables = []
    for level, x in enumerate(features):
        side, larger = variant.sizes[level : level + 2]
        sizes = [(side, side), (math.sqrt(side * larger),) * 2]
        for root in np.sqrt(range(2, variant.widest[level] + 1)):
            sizes += [(side * root, side / root), (side / root, side * root)]
        tables.append(grid_priors(x.spatial_shape, (variant.steps[level],) * 2, 0.5, np.array(sizes)))
    return np.vstack(tables)


def import_chainercv(descriptor: Descriptor) -> Model:
    """Build the network around a snapshot's arrays."""
    with open(descriptor.weights, "rb") as file:
        return _build(descriptor, Npz(file))


def _build(descriptor: Descriptor, archive: Npz) -> Model:
    # A whole trainer's snapshot has the same arrays under a longer path.
    prefix = min((name.removesuffix(_FIRST) for name in archive.names if name.endswith(_FIRST)), key=len, default=None)
    if prefix is None:
        raise InputError(f"it has no array {_FIRST}; of .npz files only ChainerCV's SSD300 and SSD512 can be run")
    variant = _SSD512 if f"{prefix}extractor/conv12_1/W" in archive.names else _SSD300
    columns = math.prod(archive.shape(f"{prefix}multibox/conf/0/b")) // 4
    if not 2 <= columns <= _MOST_COLUMNS:
        raise InputError(f"it has {columns - 1} classes, but must have from 1 to {_MOST_COLUMNS - 1}")
    provenance = settle(descriptor, "chainercv_ssd", InputSpec(size=(variant.side,) * 2), _ASSUMED)
    network = _Ssd(archive, prefix)
    canvas = make_canvas(provenance.input, float_resize=True)
    if canvas.size != (variant.side,) * 2:
        raise InputError(f"its input size is fixed at {variant.side}, but input.size is {list(canvas.size)}")
    builder = network.builder
    features = network.features(FeatureMap(normalise(builder, provenance.input), (1, 3, *canvas.size)), variant)
    offsets = network.rows(features, variant, "loc", 4)
    # ChainerCV puts y before x.
    shifts, growths = (builder.op("Gather", offsets, pair, axis=1) for pair in ([1, 0], [3, 2]))
    boxes = decode_offsets(builder, shifts, growths, _priors(features, variant), _VARIANCES)
    scores = builder.slice(builder.op("Softmax", network.rows(features, variant, "conf", columns), axis=1), 1, columns)
    return Model(finish_graph(builder, canvas, boxes, scores), canvas, columns - 1, 0.45, provenance=provenance)
