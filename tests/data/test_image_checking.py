import http.server
import threading
import time

import pytest
from PIL import Image
from reader_samples import PNG, encoded, write

from mlx_vlmtrain.data import limits
from mlx_vlmtrain.data.media import downloads, image_index
from mlx_vlmtrain.data.media.image_index import inspect_images
from mlx_vlmtrain.data.media.images import image_source, inspect_image


@pytest.fixture
def decoded(monkeypatch):
    seen = []
    monkeypatch.setattr(image_index, "inspect_image", lambda source: seen.append(source) or inspect_image(source))
    return seen


def test_only_new_and_changed_images_are_decoded(tmp_path, decoded):
    sources = [image_source(write(tmp_path / f"{i}.png", PNG)) for i in range(300)] + [image_source(PNG)]
    missing = image_source(tmp_path / "missing.png")
    first = inspect_images([*sources, *sources, missing], tmp_path / "cache")
    assert (len(decoded), first[missing].kind) == (301, "missing image")
    decoded.clear()
    write(tmp_path / "7.png", encoded(Image.new("RGB", (9, 9))))
    second = inspect_images(sources, tmp_path / "cache")
    assert (decoded, second[sources[7]].width, second[sources[8]]) == ([sources[7]], 9, first[sources[8]])


@pytest.mark.parametrize("damage", [lambda b: b"junk" * 99, lambda b: b[:5000], lambda b: b.replace(b" 4 2", b" 5 2")])
def test_a_damaged_index_heals(tmp_path, decoded, damage):
    sources = [image_source(PNG)]
    expected = inspect_images(sources, tmp_path)
    (index,) = tmp_path.iterdir()
    index.write_bytes(damage(index.read_bytes()))
    assert inspect_images(sources, tmp_path) == inspect_images(sources, tmp_path) == expected
    assert len(decoded) == 2


def test_an_unusable_cache_only_warns(tmp_path, capsys):
    assert inspect_images([image_source(PNG)], write(tmp_path / "file", ""))[image_source(PNG)].width == 4
    assert "cannot be used" in capsys.readouterr().err


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name = self.path[1:].partition("?")[0]
        if name == "silent":
            return time.sleep(0.6)
        self.send_response({"moved": 302, "loop": 302, "absent": 404}.get(name, 200))
        self.send_header("Location", "/loop" if name == "loop" else "/a.png")
        self.end_headers()
        try:
            for _ in range(100 if name in ("huge", "slow") else 1):
                self.wfile.write({"page": b"<html>", "huge": bytes(1 << 16)}.get(name, PNG))
                time.sleep(0.02 if name == "slow" else 0)
        except ConnectionError:
            pass

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_copies", {})
    downloads._client.cache_clear()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("cached", [True, False])
def test_downloads_happen_once(tmp_path, server, cached):
    source = image_source(f"{server.url}/moved")
    assert not server.requests
    for _ in range(2):
        downloads._copies.clear()  # as in a new process
        assert inspect_images([source], tmp_path if cached else None)[source].width == 4
        assert source.read() == PNG
    assert server.requests == ["/moved", "/a.png"] * (1 if cached else 2)


@pytest.mark.parametrize(
    ("name", "limit", "value", "cause"),
    [
        ("absent", "MAX_REDIRECTS", 5, "HTTP 404"),
        ("page", "MAX_REDIRECTS", 5, "not an image"),
        ("loop", "MAX_REDIRECTS", 2, "redirects"),
        ("huge", "MAX_DOWNLOAD_BYTES", limits.MB, "download limit"),
        ("silent", "DOWNLOAD_SILENCE_SECONDS", 0.1, "no reply"),
        ("slow", "DOWNLOAD_TOTAL_SECONDS", 0.1, "not finished"),
    ],
)
def test_failed_downloads_are_reported_and_not_kept(tmp_path, server, monkeypatch, name, limit, value, cause):
    monkeypatch.setattr(limits, limit, value)
    source = image_source(f"{server.url}/{name}?token=secret")
    error = inspect_images([source], tmp_path)[source]
    assert cause in error.cause and "secret" not in error.cause
    assert not list(tmp_path.glob("downloads/*"))
