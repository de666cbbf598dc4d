"""What the server refuses, whoever asks."""

import http.client
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from support.reviewing import LABELS, photos

LABEL = {"ids": [0], "before": "", "answer": "a"}


def raw_status(page, path):
    """Sends the path as it is, where a library would first tidy it."""
    connection = http.client.HTTPConnection(urlsplit(page.url).netloc)
    connection.request("GET", path)
    return connection.getresponse().status


def test_it_listens_on_the_loopback_address_alone(serve):
    photos(1)
    port = urlsplit(serve().url).port
    listening = [own.laddr for own in psutil.Process().net_connections() if own.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_another_site_can_neither_read_nor_write_even_with_the_address(serve, headers):
    photos(1)
    page = serve()
    replies = [page.request("POST", "api/label", json=LABEL, headers=headers)]
    replies += [page.request("GET", path, headers=headers) for path in ("", "picture/0/0/screen")]
    assert [reply.status_code for reply in replies] == [403] * 3 and not LABELS.exists()


def test_nothing_but_the_page_and_the_datas_pictures_is_served(serve):
    photos(1, "private")
    photos(1)
    Path("photos/link.png").symlink_to(Path("private/00.png").absolute())
    LABELS.write_text("image,answer\nprivate/00.png,a\n")
    page = serve()
    base = urlsplit(page.url).path
    paths = ["../app.py", "..%2fapp.py", "%2e%2e/app.py", "/etc/passwd", "picture/2/0/screen", "picture/-1/0/screen"]
    paths += ["picture/0/1/screen", "picture/0/0/..", "picture/../../private/00.png", "api/label", "api/_index"]
    assert {raw_status(page, base + path) for path in paths} <= {404, 405}
    assert {raw_status(page, path) for path in ("/", "/picture/0/0/screen", "/wrong/", base[:-3] + "/")} == {404}
    assert "outside" in page.cards()["link.png"]["fault"] and raw_status(page, f"{base}picture/1/0/screen") == 422
    assert raw_status(page, f"{base}picture/0/0/screen") == 200


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[]", b'{"ids": [9], "before": "", "answer": "a"}', b'{"ids": 0, "before": "", "answer": "a"}']
    + [b'{"ids": [0], "before": "", "answer": %s}' % answer for answer in (b"5", b'" "', b'"\\u0000"', b'"a\\nb"')],
)
def test_a_malformed_request_changes_nothing(serve, body):
    photos(1)
    reply = serve().request("POST", "api/label", data=body)
    assert reply.status_code == 400 and reply.json()["error"] and not LABELS.exists()
