"""`--push-to-hub`, against a Hub that the test itself serves."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from support.ours import train, write_rows
from support.rows import picture, row
from support.teaching import distill, unlabelled

from mlx_vlmtrain import InputError, TrainingError, export_adapter


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 200, {}
        if self.headers.get("Authorization") != "Bearer right":
            status = 401
        elif path == "/api/repos/create":
            asked = json.loads(body)
            hub.private = asked.get("private") or asked.get("visibility") == "private"
            reply = {"url": f"{hub.address}/me/tuned"}
        elif path == "/api/models/me/tuned":
            status, reply = 404 if hub.private is None else 200, {"id": "me/tuned", "private": hub.private}
        elif "/tree/" in path:
            reply = [{"type": "file", "path": name, "size": 1, "oid": "1"} for name in hub.files]
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        elif "/commit/" in path:
            lines = list(map(json.loads, body.splitlines()))
            for line in (line for line in lines if line["key"] == "deletedFile"):
                del hub.files[line["value"]["path"]]
            files = [line["value"] for line in lines if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            status, reply = hub.commit_status, {"commitUrl": f"{hub.address}/me/tuned/commit/1", "commitOid": "1"}
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tiny):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.address, server.private, server.files = f"http://127.0.0.1:{server.server_port}", None, {}
    server.commit_status = 200
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "right")
    secret = row([picture(56, 56), "secret question"], "secret answer") | {"system": "Be brief."}
    train(tiny("qwen2_vl"), write_rows([secret], "secret.jsonl"), iters=1)
    yield server
    server.shutdown()


@pytest.mark.parametrize("form", ["peft", "hf", "gguf"])
def test_it_is_private_and_holds_nothing_of_the_users(hub, tiny, tmp_path_factory, form):
    result = export_adapter("run", form, "secret-folder", push_to_hub="me/tuned")
    assert hub.private is True and result.address.endswith("me/tuned")
    assert hub.files.keys() == {file.name for file in result.path.iterdir()} - {"trained_on.json"}
    for name, content in hub.files.items():
        assert b"secret" not in content and str(tmp_path_factory.getbasetemp().parent).encode() not in content, name
        assert name.endswith((".md", "config.json", "vlmtrain.json")) or content == (result.path / name).read_bytes()
    assert b"Be brief." in hub.files["Modelfile" if form == "gguf" else "chat_template.jinja"]
    assert "secret.jsonl" in (result.path / "README.md").read_text()


def test_a_students_card_names_its_teacher_without_the_users_folders(hub, tiny):
    Path("run").rename("secret-teacher")
    distill(tiny("qwen2_vl"), "secret-teacher", unlabelled(range(2)))
    result = export_adapter("run", "peft", "out", push_to_hub="me/tuned")
    assert b"| Teacher | a tuning of qwen2_vl |" in hub.files["README.md"]
    assert b"model-labelled" in hub.files["README.md"]
    assert not any(b"secret" in content for content in hub.files.values())
    assert "| Teacher | secret-teacher |" in (result.path / "README.md").read_text()


def test_an_earlier_export_cannot_be_loaded_in_place_of_the_new_one(hub):
    export_adapter("run", "peft", "first", push_to_hub="me/tuned")
    second = export_adapter("run", "hf", "second", push_to_hub="me/tuned")
    assert hub.files.keys() == {file.name for file in second.path.iterdir()} - {"trained_on.json"}


def test_refusals_come_before_the_work(hub, monkeypatch):
    hub.private = False
    with pytest.raises(InputError, match=r"me/tuned.*public"):
        export_adapter("run", "peft", "out", push_to_hub="me/tuned")
    with pytest.raises(InputError, match="OWNER/NAME"):
        export_adapter("run", "peft", "out", push_to_hub="tuned")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(InputError, match="hf auth login"):
        export_adapter("run", "peft", "out", push_to_hub="me/tuned", public=True)
    assert not Path("out").exists() and not hub.files


def test_a_failed_upload_leaves_the_export(hub):
    hub.commit_status = 403
    with pytest.raises(TrainingError, match=r"me/tuned.*out"):
        export_adapter("run", "peft", "out", push_to_hub="me/tuned", public=True)
    assert hub.private is False and Path("out/adapter_model.safetensors").exists()
