import pytest

from jsk_dl_perception.doctor.error_kinds import DriverError, ErrorKind, WrongValuesError, error_kind


def cupy_error(module, status):
    """Return an error like those that CuPy raises in this module."""
    return type("Error", (RuntimeError,), {"__module__": f"cupy_backends.cuda.{module}", "status": status})()


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (MemoryError(), ErrorKind.OUT_OF_MEMORY),
        (cupy_error("api.runtime", 2), ErrorKind.OUT_OF_MEMORY),
        (cupy_error("api.driver", 222), ErrorKind.UNSUPPORTED_PTX),
        (cupy_error("api.driver", 700), None),
        (cupy_error("libs.nvrtc", 2), None),
        (DriverError("CUDA_ERROR_DEVICE_UNAVAILABLE", 46), ErrorKind.DEVICE_BUSY),
        (RuntimeError("cudaMalloc failed: Out of memory"), ErrorKind.OUT_OF_MEMORY),
        (WrongValuesError(), ErrorKind.WRONG_VALUES),
        (OSError("libcuda.so.1: cannot open shared object file"), ErrorKind.LIBRARY_NOT_LOADED),
        (RuntimeError("CUDNN_STATUS_EXECUTION_FAILED"), None),
    ],
)
def test_an_error_is_known_by_its_type_or_status(error, kind):
    assert error_kind(error) is kind
