"""Every kernel compiles for every supported generation of GPU. This needs NVRTC, and no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.program import NVRTC_OPTIONS, OPTIONAL_FILES, read_kernel_file
from jsk_dl_perception.engines.cuda.compiler.tiles import TILES, WGMMA_OPTION
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.loading import import_model
from support.emulator import KERNEL_FILES, hand_written_source, without_hand_written_kernels
from support.layers import LAYERS, dense, with_layer
from support.machine import shared
from support.real_models import MODELS
from support.regions import with_pooling
from support.transformers import with_selection, with_transformer

ARCHITECTURES = (53, 72, 75, 87, 90)
# CuPy adds these.
OPTIONS = (*NVRTC_OPTIONS, "-ftz=true", "--device-as-default-execution-space")


def kernels_in(source):
    return re.findall(r"__global__ void (?:__launch_bounds__\([\d, ]+\)\s+)?(\w+)", source)


def assert_generated_kernels_compile(model, precision):
    # The hand-written kernels are the same in every plan and take most of the time, so one test has them.
    source = without_hand_written_kernels(compile_model(model, precision, Hardware(use_cudnn=True)).source)
    assert "fused_0" in kernels_in(source)
    assert_compiles(source, kernels_in(source), ARCHITECTURES)


def assert_compiles(source, kernels, architectures, *options):
    from cupy_backends.cuda.libs import nvrtc

    assert nvrtc.getVersion()[0] == 12

    def kernels_compiled_for(architecture):
        program = nvrtc.createProgram(source, "plan.cu", [], [])
        try:
            nvrtc.compileProgram(program, [*options, *OPTIONS, f"-arch=sm_{architecture}"])
        except nvrtc.NVRTCError:
            pytest.fail(f"sm_{architecture}: {nvrtc.getProgramLog(program)}")
        binary = nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)
        return [kernel for kernel in kernels if f".text.{kernel}\0".encode() in binary]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(kernels_compiled_for, architectures)) == [kernels] * len(architectures)


def test_every_kernel_file_is_part_of_the_source():
    sources = hand_written_source("fp32") + "".join(tile.source() for tile in TILES)
    assert KERNEL_FILES
    assert [path.name for path in KERNEL_FILES if path.read_text() not in sources] == []


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_whole_plan(cuda12, precision):
    source = compile_model(with_layer(dense), precision, Hardware(use_cudnn=True)).source
    expected = {"preprocess_uint8", "conv_plain", "nms_find_candidates", "nms_suppress", "fused_0"}
    assert expected <= set(kernels_in(source))
    optional = [read_kernel_file(name) for name in OPTIONAL_FILES]
    assert not any(text in source for text in optional)
    source = "\n".join([source, *optional])
    assert "matmul" in kernels_in(source)
    assert_compiles(source, kernels_in(source), ARCHITECTURES)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.kernel)
def test_each_tile(cuda12, tile):
    if tile.uses_wgmma:
        assert_compiles(tile.source(), [tile.kernel], [90], WGMMA_OPTION)
    else:
        assert_compiles(tile.source(), [tile.kernel], (87, 90))


# The precision only changes the type of a feature map, so each of these two tests takes one.
@pytest.mark.parametrize("layer", LAYERS)
def test_each_operators_kernels(cuda12, layer):
    assert_generated_kernels_compile(with_layer(layer), "fp32")


def test_a_transformers_kernels(cuda12):
    source = without_hand_written_kernels(compile_model(with_transformer(), "fp16", Hardware(use_tiles=True)).source)
    assert any(kernel.startswith("attention") for kernel in kernels_in(source))
    assert_compiles(source, kernels_in(source), (87, 90))


def test_the_kernels_that_read_prompts(cuda12, owlvit):
    assert_generated_kernels_compile(import_model(resolve_model(str(owlvit))), "fp16")


def test_the_kernels_that_select_and_sample(cuda12):
    source = without_hand_written_kernels(compile_model(with_selection(), "fp32").source)
    assert_compiles(source, kernels_in(source), ARCHITECTURES[:1])


def test_the_kernels_that_pool_regions(cuda12):
    assert_generated_kernels_compile(with_pooling(), "fp16")


@pytest.mark.parametrize("name", MODELS)
def test_a_real_models_kernels(cuda12, name):
    assert_generated_kernels_compile(import_model(resolve_model(str(shared(f"models/{MODELS[name][0]}")))), "fp16")
