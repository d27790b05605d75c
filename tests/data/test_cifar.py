import hashlib
import http.server
import socket
import sys
import threading

import numpy as np
import pytest

from clvit.data.images.decoder import Decoding
from clvit.data.sources import cifar, datasets
from clvit.errors import UserError
from tests.helpers import cifar_archive

ARCHIVE, TRAIN_PIXELS = cifar_archive()


@pytest.fixture
def server(monkeypatch):
    """Stands in for the publisher, on loopback. It promises ARCHIVE and sends `server.body`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(ARCHIVE)))
            self.end_headers()
            self.wfile.write(self.server.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.requests = ARCHIVE, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(ARCHIVE).hexdigest())
        yield server
        server.shutdown()


def test_downloads_once_and_gives_the_exact_pixels(server, cache):
    datasets.load("cifar100", Decoding(64))
    dataset = datasets.load("cifar100", Decoding(64))
    assert server.requests == 1
    assert (dataset.class_names[7], len(dataset.train), len(dataset.test)) == ("class7", 200, 100)
    labels = {dataset.train.read(i).tobytes(): dataset.train.labels[i] for i in range(200)}
    assert [labels[pixels.tobytes()] for pixels in TRAIN_PIXELS] == [i % 100 for i in range(200)]
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("body", [ARCHIVE[:5000], ARCHIVE[::-1]], ids=["cut short", "damaged"])
def test_a_bad_download_is_not_kept(server, cache, body):
    server.body = body
    with pytest.raises(UserError, match="cut short or damaged"):
        datasets.load("cifar100", Decoding(64))
    assert [path.suffix for path in (cache / "downloads").iterdir()] in ([], [".lock"])
    server.body = ARCHIVE
    assert len(datasets.load("cifar100", Decoding(64)).test) == 100


def test_without_a_network_it_says_what_to_put_where(cache, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{closed.getsockname()[1]}/c.tar.gz")
        with pytest.raises(UserError) as refusal:
            datasets.load("cifar100", Decoding(64))
        place = cache / "downloads" / "cifar-100-binary.tar.gz"
        assert cifar.URL in str(refusal.value) and str(place) in str(refusal.value)
        place.write_bytes(ARCHIVE)
        assert len(datasets.load("cifar100", Decoding(64)).train) == 200


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"hello", "no tar file"),
        (ARCHIVE[: len(ARCHIVE) // 2], "cut short"),
        (cifar_archive(**{"test.bin": None})[0], "lacks test.bin"),
        (cifar_archive(**{"train.bin": bytes(3073)})[0], "whole records"),
        (cifar_archive(**{"train.bin": np.full(3074, 100, np.uint8).tobytes()})[0], "above 99"),
        (cifar_archive(**{"fine_label_names.txt": b"a\nb\n"})[0], "names 2 classes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_local_archive_is_checked_by_its_structure(tmp_path, cache, content, reason):
    (tmp_path / "c.tar.gz").write_bytes(content)
    with pytest.raises(UserError, match=reason):
        datasets.load(str(tmp_path / "c.tar.gz"), Decoding(64))
