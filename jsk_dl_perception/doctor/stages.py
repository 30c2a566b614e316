"""The process in which stages run. It reports each fact as it learns it, since the next call may be its last."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from jsk_dl_perception.doctor import nvidia
from jsk_dl_perception.doctor.facts import Facts, Update
from jsk_dl_perception.errors import DetectorError, one_line
from jsk_dl_perception.processes import die_with_parent


def _python(_: Facts) -> Iterator[Update]:
    import_module("numpy")
    yield {}


def _ros(_: Facts) -> Iterator[Update]:
    for name in ("rclpy.node", "vision_msgs.msg", "diagnostic_msgs.msg"):
        import_module(name)
    yield {}


def _cpu(facts: Facts) -> Iterator[Update]:
    for name in ("numpy", "cv2", "PIL", "onnx", "onnxruntime"):
        yield {"importing": name}
        import_module(name)
    from jsk_dl_perception.doctor.trials import convolve

    yield from convolve("cpu", facts)


def _cv_bridge(_: Facts) -> Iterator[Update]:
    if find_spec("cv_bridge") is None:
        return
    yield {"has_cv_bridge": True}
    # Importing it proves little: it loads its compiled part only to convert.
    pixel = SimpleNamespace(width=1, height=1, step=3, encoding="rgb8", is_bigendian=0, data=bytes([1, 2, 3]))
    found = import_module("cv_bridge").CvBridge().imgmsg_to_cv2(pixel, "bgr8").tolist()
    if found != [[[3, 2, 1]]]:
        raise ArithmeticError(f"it turns the rgb8 pixel [1, 2, 3] into {found} in bgr8")


_WITHOUT_TRIALS: dict[str, Callable[[Facts], Iterator[Update]]] = {
    "python": _python,
    "ros": _ros,
    "cpu": _cpu,
    "driver": nvidia.driver,
    "device": nvidia.device,
    "cuda": nvidia.cuda,
    "cudnn": nvidia.cudnn,
    "cv_bridge": _cv_bridge,
}


def _run(stage: str, facts: Facts) -> Iterator[Update]:
    if stage in _WITHOUT_TRIALS:
        return _WITHOUT_TRIALS[stage](facts)
    # Imported only now, since it needs the libraries that the stages above are about.
    from jsk_dl_perception.doctor import trials

    return trials.model(facts) if stage == "model" else trials.convolve(stage, facts)


def main() -> None:
    """Run the stages in turn, and end at the first that fails, since it may have spoilt the process."""
    parent, pipe, known, *stages = sys.argv[1:]
    die_with_parent(int(parent))
    facts = Facts(**json.loads(known))

    def report(message: Update) -> None:
        nonlocal facts
        facts = replace(facts, **message.get("facts", {}))
        os.write(int(pipe), json.dumps(message).encode() + b"\n")

    for stage in filter(lambda stage: facts.reaches(stage), stages):
        report({"stage": stage})
        try:
            for update in _run(stage, facts):
                report({"facts": update})
            outcome: Update = {"passed": [*facts.passed, stage]}
        except BaseException as error:
            kind = "" if isinstance(error, DetectorError | ArithmeticError) else f"{type(error).__name__}: "
            outcome = {"errors": {**facts.errors, stage: kind + one_line(error)}}
        report({"facts": {**outcome, "libraries": sorted({*facts.libraries, *nvidia.loaded_libraries()})}})
        if stage in facts.errors:
            break
    else:
        report({"done": True})
    # Tearing CUDA down could hang.
    os._exit(0)


if __name__ == "__main__":
    main()
