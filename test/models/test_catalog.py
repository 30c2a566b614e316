"""Downloads of catalog models, from a real HTTP server on loopback."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jsk_dl_perception import Detector, DetectorError
from jsk_dl_perception.models import catalog
from jsk_dl_perception.models.catalog import CATALOG, CatalogEntry, fetch
from support import spotter as spotters

MODEL = spotters.build().SerializeToString()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A catalog entry, and the list of paths that its server has been asked for."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response({"/absent": 404, "/moved": 302}.get(self.path, 200))
            self.send_header("Location", "/model")
            self.send_header("Content-Length", str(len(MODEL)))
            self.end_headers()
            self.wfile.write({"/cut": MODEL[:100], "/other": MODEL[::-1]}.get(self.path, MODEL))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("JSK_DL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        entry = CatalogEntry(
            name="spotter",
            summary="",
            credit="Tests",
            licence="CC0-1.0",
            url=f"http://127.0.0.1:{server.server_port}/moved",
            sha256=hashlib.sha256(MODEL).hexdigest(),
            descriptor={"weights": "s.onnx", "label_names": ["a", "b", "c"]},
        )
        yield entry, requests
        server.shutdown()


def test_a_catalog_model_downloads_once_with_its_licence_and_then_works_offline(served, monkeypatch, capfd):
    entry, requests = served
    monkeypatch.setitem(CATALOG, entry.name, entry)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fetch, [entry] * 4)) == {entry.path}
    shown = capfd.readouterr().err
    assert "licence CC0-1.0" in shown
    assert "━" in shown
    with Detector("spotter", device="cpu") as detector:
        assert detector.detect(spotters.scene(("red", 0, 0))).labels == ["a"]
    assert requests == ["/moved", "/model"]


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_file_of_the_hub_comes_from_the_mirror_in_hf_endpoint(served, monkeypatch, ending):
    entry, requests = served
    monkeypatch.setenv("HF_ENDPOINT", entry.url.replace("/moved", "/mirror") + ending)
    on_hub = replace(entry, url="https://huggingface.co/maker/spotter/resolve/main/s.onnx")
    # Checked first, so that a fault cannot send the request to the hub.
    assert on_hub.download_url.startswith("http://127.0.0.1:")
    assert fetch(on_hub).read_bytes() == MODEL
    assert requests == ["/mirror/maker/spotter/resolve/main/s.onnx"]
    assert entry.download_url == entry.url


def test_the_files_that_go_with_a_model_come_from_beside_it_and_are_checked_too(served):
    entry, requests = served
    entry = replace(entry, companions={"config.json": entry.sha256})
    config = fetch(entry).with_name("config.json")
    config.write_text("damaged")
    fetch(entry)
    assert config.read_bytes() == MODEL
    assert requests == ["/config.json", "/moved", "/model", "/config.json"]
    with pytest.raises(
        DetectorError, match=r"cannot download absent of spotter from .*/absent: .*copy it to .*/absent"
    ):
        fetch(replace(entry, companions={"absent": entry.sha256}))


def test_a_damaged_copy_is_downloaded_again(served):
    entry, _ = served
    fetch(entry).write_bytes(MODEL[:-1])
    assert fetch(entry).read_bytes() == MODEL


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent", "Not Found.*copy it to"),
        ("cut", "closed .* bytes before the end"),
        ("other", "has sha256 .* not kept"),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(served, path, message):
    entry, _ = served
    with pytest.raises(DetectorError, match=message):
        fetch(replace(entry, url=entry.url.replace("moved", path)))
    assert [file.name for file in entry.path.parent.iterdir()] == [".s.onnx.lock"]


def test_a_server_that_never_answers_is_given_up(served, monkeypatch):
    monkeypatch.setattr(catalog, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(DetectorError, match=r"no answer in 0\.2 s"):
        fetch(replace(served[0], url=f"http://127.0.0.1:{silent.getsockname()[1]}/"))
