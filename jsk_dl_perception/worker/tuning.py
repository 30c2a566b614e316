"""Tune a model in a process of its own, which loads it as a worker would. A client never loads CUDA itself."""

import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jsk_dl_perception.engines.backends import device_index
from jsk_dl_perception.errors import DetectorError, InputError, one_line
from jsk_dl_perception.processes import MonitoredChild, Reporter, describe_exit, last_output_line
from jsk_dl_perception.worker.messages import LoadMessage, LoadRequest

if TYPE_CHECKING:
    from jsk_dl_perception.models.model import Model

# For each step that the child reports. The longest is a load, with empty compiler caches on a board.
_STEP_SECONDS = 900


def tune(request: LoadRequest, device: str, on_progress: Callable[[str], None]) -> dict[str, Any]:
    """Time the model's kernels, store the fastest, and return the fields of a `TuningResult`. Raises DetectorError."""
    packet = LoadMessage(request, client_id="", code_checksum="").encode().decode()
    with tempfile.TemporaryFile() as output:
        arguments = (packet, device, *(request.crop or ()))
        with MonitoredChild(__name__, *arguments, stdout=output, stderr=output, start_new_session=True) as child:
            child.set_time_limit(_STEP_SECONDS)
            try:
                for report in child.reports():
                    child.set_time_limit(_STEP_SECONDS)
                    match report:
                        case {"result": dict(result)}:
                            return result
                        case {"error": message, "is_input_error": is_input_error}:
                            raise (InputError if is_input_error else DetectorError)(f"cannot tune: {message}")
                    on_progress(report["progress"])
            except TimeoutError as timeout:
                raise DetectorError(f"cannot tune: its process {timeout}") from None
        output.seek(0)
        ending = describe_exit(child.process.returncode or 0) + last_output_line(output.read())
    raise DetectorError(f"cannot tune: its process {ending}")


def main(reporter_argument: str, packet: str, device: str, *crop: str) -> None:
    """The child's side of `tune`."""
    reporter = Reporter(reporter_argument)
    request = LoadMessage.decode(packet.encode()).request
    try:
        model = _read_model(request, *map(int, crop))
        engine = request.backend.engine.import_class()(device_index(device))
        result = engine.tune(model, request.backend, lambda text: reporter.send({"progress": text}))
        reporter.send({"result": result._asdict()})
    except Exception as error:
        reporter.send({"error": one_line(error), "is_input_error": isinstance(error, InputError)})


def _read_model(request: LoadRequest, width: int = 0, height: int = 0) -> "Model":
    # It loads ONNX, which a client does without.
    from jsk_dl_perception.models.loading import crop_model, import_model

    model = import_model(request.descriptor)
    return crop_model(model, (width, height)) if width else model
