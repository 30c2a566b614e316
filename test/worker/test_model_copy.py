"""A detector goes on with the model that it loaded, whatever becomes of the files."""

import io
import os
import resource
import shutil
import subprocess
import threading
import weakref
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.engines.backends import CPU
from jsk_dl_perception.files import checksum
from jsk_dl_perception.models import catalog
from jsk_dl_perception.models.descriptor import Descriptor
from jsk_dl_perception.worker.file_stamp import FileStamp
from jsk_dl_perception.worker.messages import LoadRequest
from jsk_dl_perception.worker.model_copy import ModelCopy
from jsk_dl_perception.worker.protocol import ModelChangedError
from jsk_dl_perception.worker.server import model_reader
from support import caffe_files, darknet_files
from support import spotter as spotters
from support.exports import queries, saved
from support.machine import cached, processes, shared, start_python, wait_for, worker_of
from support.memory_files import memory_files
from support.networks import noise
from support.oracle import assert_same, rows_of
from support.seeding import photo
from support.spotter import scene

RED = scene(("red", 0, 0))
OLD_SCORE = pytest.approx(0.924, abs=0.003)
NEW_SCORE = pytest.approx(0.971, abs=0.003)


def deploy(folder, gain=8.0, name="old"):
    """Write a descriptor, names, and an ONNX file with external data. Return the descriptor's path."""
    folder.mkdir(exist_ok=True)
    (folder / "m.data").unlink(missing_ok=True)
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 100}
    onnx.save(spotters.build(gain=gain), folder / "m.onnx", **options)
    (folder / "names.txt").write_text(f"{name}\ngreen\nblue")
    (folder / "m.yaml").write_text("weights: m.onnx\nlabel_names: names.txt")
    return folder / "m.yaml"


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


def answer(detector):
    found = detector.detect(RED)
    return found.labels[0], found.scores[0]


def ruin(folder):
    """Write over each file in place, which an open descriptor would not outlast."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(b"ruined")


def kill_worker(device="cpu"):
    worker = worker_of(device)
    worker.kill()
    wait_for(lambda: worker not in processes("server"))


def test_each_kind_of_change_reaches_a_new_detector_and_no_running_one(tmp_path, on_device):
    new = deploy(tmp_path / "new", gain=9.0, name="new").parent

    def touch(folder):
        for path in folder.iterdir():
            path.touch()

    def overwrite(folder):
        for path in folder.iterdir():
            before = path.stat()
            shutil.copyfile(new / path.name, path)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def rename_external_data(folder):
        os.replace(shutil.copy(new / "m.data", tmp_path), folder / "m.data")

    def replace_folder(folder):
        shutil.copytree(new, folder.resolve().rename(tmp_path / "retired").with_name("replace_folder"))

    def relink(folder):
        point(folder, new)

    def delete(folder):
        shutil.rmtree(folder.resolve())

    changes = {
        touch: ("old", OLD_SCORE),
        overwrite: ("new", NEW_SCORE),
        rename_external_data: ("old", NEW_SCORE),
        replace_folder: ("new", NEW_SCORE),
        relink: ("new", NEW_SCORE),
        delete: None,
    }
    links = {change: tmp_path / f"{change.__name__}_link" for change in changes}
    for change, link in links.items():
        point(link, deploy(tmp_path / change.__name__).parent)
    # As in a workspace that was built with --symlink-install.
    point(tmp_path / "delete/m.data", (tmp_path / "delete/m.data").rename(tmp_path / "delete/linked.data"))
    running = [Detector(link / "m.yaml", **on_device) for link in links.values()]
    before = [answer(detector) for detector in running]
    for change, link in links.items():
        change(link)
    for change, expected in changes.items():
        if expected:
            with Detector(links[change] / "m.yaml", **on_device) as detector:
                assert answer(detector) == expected, change.__name__
    kill_worker(running[0].device)
    assert [answer(detector) for detector in running] == before == [("old", OLD_SCORE)] * len(changes)
    for detector in running:
        detector.close()


@pytest.mark.extended
def test_each_format_is_loaded_again_from_its_copy(tmp_path, monkeypatch):
    detr = shutil.copy(catalog.CATALOG[cached("detr-resnet-50")].path, tmp_path)
    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    (tmp_path / "models").mkdir()
    in_cache = spotters.write(tmp_path / "models/c.onnx")
    entry = catalog.CatalogEntry("c", "", "", "", url="", sha256=checksum(in_cache), descriptor={"weights": "c.onnx"})
    monkeypatch.setitem(catalog.CATALOG, "c", entry)
    (tmp_path / "detr.yaml").write_text(f"weights: {detr}\ninput: {{size: [96, 64]}}")
    frame = photo("faces")
    caffe, _ = caffe_files.write_seeded(tmp_path, caffe_files.SMALL, frame)
    # Smaller weights keep an untrained network's boxes finite.
    blobs = caffe_files.seeded_blobs(caffe_files.vgg_ssd(300))
    chainer = caffe_files.write_as_chainer(tmp_path / "m.npz", {name: [x / 2 for x in blobs[name]] for name in blobs})
    models = ["c", darknet_files.write(tmp_path), caffe, chainer, tmp_path / "detr.yaml"]
    detectors = [Detector(model, device="cpu", score_thresh=0) for model in models]
    before = [rows_of(detector.detect(frame)) for detector in detectors]
    ruin(tmp_path)
    kill_worker()
    for detector, rows in zip(detectors, before, strict=True):
        with detector:
            assert len(rows) and np.array_equal(rows_of(detector.detect(frame)), rows)


def test_a_new_shape_of_frame_and_a_lower_backend_get_the_same_model(saboteur, tmp_path):
    model = saved(queries(dynamic=True), tmp_path, "input: {size: [100, 60], resize: short_side}")
    frames = [noise(width, 60).pixels for width in (70, 90)]
    with Detector(model, device="cpu", score_thresh=0.2) as detector:
        expected = [rows_of(detector.detect(frame)) for frame in frames]
    wait_for(lambda: not processes())
    with Detector(model, precision="fp32", score_thresh=0.2) as detector:
        ruin(tmp_path)
        assert_same(rows_of(detector.detect(frames[0])), expected[0])
        assert saboteur.prepared()[-1] == (70, 60)
        saboteur.inject("nan")
        assert_same(rows_of(detector.detect(frames[1])), expected[1])
        assert detector.rung == "cpu"


@pytest.mark.extended
def test_match_aspect_crops_the_model_that_was_loaded(tmp_path, on_device):
    weights = shared("models/darknet/yolo-fastest-1.1.weights")
    for source in (weights, weights.with_suffix(".cfg")):
        shutil.copyfile(source, tmp_path / source.name)
    frame = photo("faces")[:200]
    settings = {"match_aspect": True, "precision": "fp32", "score_thresh": 0.1, **on_device}
    with Detector(weights, **settings) as intact, Detector(tmp_path / weights.name, **settings) as detector:
        ruin(tmp_path)
        expected = rows_of(intact.detect(frame))
        assert len(expected) and np.array_equal(rows_of(detector.detect(frame)), expected)


@pytest.mark.extended
def test_all_users_of_a_model_hold_one_copy_which_goes_with_the_last(spotter):
    others = memory_files("jsk_dl_model")
    with Detector(spotter, device="cpu", cpu_threads=1), Detector(spotter, device="cpu", cpu_threads=2):
        assert len(memory_files("jsk_dl_model") - others) == 1
        assert memory_files("jsk_dl_model", worker_of("cpu").pid) == memory_files("jsk_dl_model") - others
    with Detector(spotter, device="cpu") as first:
        kill_worker()
        # The newcomer's worker reads the file again, and the first detector then takes that copy for its own.
        with Detector(spotter, device="cpu"):
            first.detect(RED)
            assert len(memory_files("jsk_dl_model") - others) == 1
    assert memory_files("jsk_dl_model") <= others


@pytest.mark.extended
def test_a_model_runs_where_a_limit_forbids_its_copy(tmp_path):
    model = spotters.build()
    model.doc_string = "x" * (3 << 20)
    onnx.save(model, tmp_path / "m.onnx")
    script = f"""
import numpy, resource
resource.setrlimit({resource.RLIMIT_FSIZE}, (2 << 20, 2 << 20))
from jsk_dl_perception import Detector
with Detector({str(tmp_path / "m.onnx")!r}, device="cpu") as detector:
    print(detector.detect(numpy.full((64, 64, 3), (255, 0, 0), "u1")).labels[0])
"""
    output, log = start_python("-c", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
    assert output == "blue\n" and "no room for a copy" in log


def test_a_redeployment_between_the_names_and_the_weights_gives_no_mixture(tmp_path, monkeypatch):
    link = tmp_path / "current"
    point(link, deploy(tmp_path / "old").parent)
    deploy(tmp_path / "new", gain=9.0, name="new")
    make_request = LoadRequest.for_current_files
    calls = count()

    def redeploy_first(*arguments):
        if next(calls) == 0:
            point(link, tmp_path / "new")
        return make_request(*arguments)

    monkeypatch.setattr(LoadRequest, "for_current_files", redeploy_first)
    with Detector(link / "m.yaml", device="cpu") as detector:
        assert answer(detector) == ("new", NEW_SCORE)


def test_a_change_while_the_worker_reads_is_noticed_even_if_it_is_undone(tmp_path, monkeypatch):
    link = tmp_path / "current"
    point(link, deploy(tmp_path / "old").parent)
    deploy(tmp_path / "new", gain=9.0)
    import_model = model_reader.import_model

    def import_from_elsewhere(descriptor):
        point(link, tmp_path / "new")
        model = import_model(descriptor)
        point(link, tmp_path / "old")
        return model

    monkeypatch.setattr(model_reader, "import_model", import_from_elsewhere)
    with pytest.raises(ModelChangedError):
        model_reader.ModelReader().read(LoadRequest.for_current_files(Descriptor(str(link / "m.onnx")), CPU))


@pytest.mark.extended
def test_files_that_never_rest_are_refused(tmp_path):
    model = deploy(tmp_path)
    stop = threading.Event()

    def keep_writing():
        while not stop.wait(0.01):
            (tmp_path / "m.data").touch()

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        with pytest.raises(DetectorError, match="keep changing"):
            Detector(model, device="cpu")
    finally:
        stop.set()
        writer.join()


def test_a_pipe_does_not_count_as_a_changing_file():
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        stamp = FileStamp([Path(f"/dev/fd/{reader}")])
        pipe.write(b"cup\n")
        assert stamp.is_current()


def test_a_copy_that_is_being_closed_cannot_be_found_any_more():
    found_while_closing = []

    class WatchedFile(io.FileIO):
        def close(self):
            found_while_closing.append(reference())
            super().close()

    original = ModelCopy.of([io.BytesIO(b"weights")])
    copy = ModelCopy([WatchedFile(os.dup(original.descriptors[0]))])
    reference = weakref.ref(copy)
    del copy
    assert found_while_closing[0] is None
