"""An open-vocabulary model in the worker: each client's own words, and changes of them."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from jsk_dl_perception import Detector, DetectorError, InputError, Tracker
from jsk_dl_perception.engines.backends import CPU
from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.images.encodings import Frame
from jsk_dl_perception.models.catalog import resolve_model
from jsk_dl_perception.models.limits import MAX_PROMPT_TOKENS, MAX_PROMPTS
from jsk_dl_perception.processes import child_environment
from jsk_dl_perception.worker import protocol
from jsk_dl_perception.worker.client.connection import Connection
from jsk_dl_perception.worker.messages import FrameRequest, LoadRequest
from support import owlvit as owlvits
from support.machine import processes
from support.networks import noise
from support.oracle import rows_of

PIXELS = noise(160, 120).pixels
CUPS = ["a red cup", "a box"]
DOGS = ["a dog", "cat", "a box"]


def found_in(detector, **settings):
    found = detector.detect(PIXELS, **settings)
    assert len(found)
    return found.labels, rows_of(found).tolist()


def test_clients_with_other_words_share_one_model_and_keep_their_own(tmp_path, on_device):
    folder = owlvits.write(tmp_path)
    with Detector(folder, label_names=CUPS, **on_device) as first:
        cups = found_in(first)
        (worker,) = processes("server")
        read_before = worker.io_counters().read_chars
        with Detector(folder, label_names=DOGS, **on_device) as second, ThreadPoolExecutor(8) as pool:
            dogs = found_in(second)
            assert worker.io_counters().read_chars - read_before < (folder / "model.safetensors").stat().st_size
            assert second.model_info == first.model_info
            assert set(cups[0]) <= set(CUPS) and set(dogs[0]) <= set(DOGS) and cups[1] != dogs[1]
            assert list(pool.map(found_in, [first, second] * 20)) == [cups, dogs] * 20


def test_words_change_without_a_load_and_outlast_the_worker(tmp_path, on_device):
    folder = owlvits.write(tmp_path / "model")
    with Detector(folder, label_names=DOGS, **on_device) as detector:
        dogs = found_in(detector)
    with Detector(folder, label_names=CUPS, **on_device) as detector:
        folder.rename(tmp_path / "gone")
        cups = found_in(detector)
        assert found_in(detector, label_names=DOGS) == dogs
        assert (found_in(detector), detector.label_names) == (cups, tuple(CUPS))

        # The second frame is at the worker when the words change, and keeps those that it was sent with.
        stream = detector.detect_many([PIXELS] * 3)
        labels = [next(stream).labels]
        detector.label_names = DOGS
        assert labels + [found.labels for found in stream] == [cups[0], cups[0], dogs[0]]

        for bad, message in [("cup " * 15, "the limit is 14"), (None, "needs label_names")]:
            with pytest.raises(InputError, match=message):
                detector.label_names = bad
        (worker,) = processes("server")
        worker.kill()
        assert (found_in(detector), detector.label_names, detector.worker_faults) == (dogs, tuple(DOGS), 1)


def test_the_thresholds_are_the_models_and_tiles_classes_and_the_tracker_work(owlvit, on_device):
    with Detector(owlvit, label_names=DOGS, **on_device) as detector:
        found = detector.detect(PIXELS)
        assert detector.score_thresh == 0.1 < found.scores.min() < 0.25
        assert set(detector.detect(PIXELS, classes="cat", score_thresh=0).labels) == {"cat"}
        tiled = detector.detect(PIXELS, tile_size=80, label_names=CUPS)
        assert len(tiled) > len(detector.detect(PIXELS, label_names=CUPS)) and set(tiled.labels) <= set(CUPS)
        # No score would give a usual model's box an id at once.
        assert found.scores.max() < 0.7 and Tracker().update(found, PIXELS, 0).track_ids[0] == 1
    with Detector(owlvit, label_names=DOGS, score_thresh=0.25, tile_size=80, **on_device) as detector:
        assert detector.score_thresh == 0.25
        detector.score_thresh = None
        assert detector.score_thresh == 0.1


def test_a_blank_line_keeps_its_id_and_finds_nothing(owlvit, tmp_path):
    (tmp_path / "words.txt").write_text("a red cup\n\na box\n")
    with Detector(owlvit, label_names=tmp_path / "words.txt", score_thresh=0, device="cpu") as detector:
        assert detector.label_names == ("a red cup", "1", "a box")
        found = detector.detect(PIXELS)
        assert (found.labels, set(found.class_ids)) == (detector.detect(PIXELS, label_names=CUPS).labels, {0, 2})


def test_a_model_without_words_is_refused_before_a_worker_starts(owlvit):
    with pytest.raises(InputError, match="needs label_names"):
        Detector(owlvit, device="cpu")
    assert processes() == []


def test_the_longest_request_fits_into_a_packet():
    prompts = ((49407,) * MAX_PROMPT_TOKENS,) * MAX_PROMPTS
    params = DetectionParams(1 / 3, 1 / 3, 10_000, classes=list(range(MAX_PROMPTS)), prompts=prompts)
    assert len(FrameRequest((16384, 4096), "bgra8", params).encode()) + 100 < protocol._MAX_PACKET_BYTES


def test_nonsensical_prompts_end_only_their_own_connection(owlvit):
    params = DetectionParams(0, 1, 10, prompts=((598, 599),))
    fields = json.loads(FrameRequest((160, 120), "bgr8", params).encode())
    with Detector(owlvit, label_names=CUPS, device="cpu", cpu_threads=1) as bystander:
        cups = found_in(bystander)
        for prompts in ([], [[]], [[600]], [[-1]], [[1.5]], [[1] * 17], [[1]] * 513, "cup", None):
            with closing(Connection("cpu", child_environment())) as connection:
                connection.load(LoadRequest.for_current_files(resolve_model(str(owlvit)), CPU), "")
                connection.submit(Frame(PIXELS, "bgr8"), params)
                assert len(connection.collect()) == 10
                changed = fields | {"params": fields["params"] | {"prompts": prompts}}
                protocol.send(connection._socket, json.dumps(changed).encode())
                with pytest.raises(DetectorError, match="closed the connection"):
                    connection.collect()
        # These leave while their prompts are being encoded.
        for token_id in range(10):
            with closing(Connection("cpu", child_environment())) as connection:
                connection.load(LoadRequest.for_current_files(resolve_model(str(owlvit)), CPU), "")
                prompts = tuple((token_id, other) for other in range(MAX_PROMPTS))
                connection.submit(Frame(np.zeros_like(PIXELS), "bgr8"), DetectionParams(0, 1, 10, prompts=prompts))
        assert (found_in(bystander, label_names=CUPS[::-1])[0], bystander.worker_faults) == (cups[0], 0)
