"""The CUDA source that NVRTC compiles: the files of kernels/, with what the compiler has generated."""

from collections.abc import Mapping
from importlib.resources import files

from jsk_dl_perception.engines.cuda.compiler.hardware import TILE_THREADS, Tile

NVRTC_OPTIONS = ("--std=c++17",)
C_TYPES = {"float16": "half_t", "float32": "float", "uint8": "unsigned char"}
_OF_PLANS = ("map.cuh", "request.cuh", "paint.cu", "convolve.cu", "multiply.cu", "nms.cu", "gather.cu")
_OF_TILES = ("tensor_cores.cuh", "convolve_tile.cuh")


def kernel_file(name: str) -> str:
    """The text of one file of kernels/."""
    return (files("jsk_dl_perception.engines.cuda") / "kernels" / name).read_text()


def plan_source(dtype: str, generated: Mapping[str, str]) -> str:
    """A plan's kernels. `generated` has the arguments and the body of each formula's kernel, by its name."""
    kernels = (f'extern "C" __global__ void {name}{code}' for name, code in generated.items())
    return "\n".join([_basics(dtype), *map(kernel_file, _OF_PLANS), *kernels])


def tile_source(tile: Tile) -> str:
    """A tensor-core kernel. It depends on no model, so all share its compiled form."""
    head = f'extern "C" __global__ void __launch_bounds__({TILE_THREADS}) {tile.kernel}(const Convolution c)'
    body = f"convolve_tile<{', '.join(map(str, tile))}>(c);"
    return "\n".join([_basics("float16"), *map(kernel_file, _OF_TILES), f"{head} {{ {body} }}\n"])


def _basics(dtype: str) -> str:
    feature = f"typedef {C_TYPES[dtype]} feature_t;"
    return "\n".join([kernel_file("half.cuh"), feature, kernel_file("values.cuh"), kernel_file("patches.cuh")])
