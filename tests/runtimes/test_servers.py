"""Exports behind Ollama, and behind mlx-vlm's server as docs/serving.md has it."""

import base64
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from support.manual import DOCS, examples, run_example

from mlx_vlmtrain import export_adapter


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("form", ["gguf", "hf"])
def test_ollama_tells_two_pictures_apart(two_pictures, serve, monkeypatch, family, form):
    export_adapter(two_pictures(family), form, "export")
    if form == "hf":
        Path("export/Modelfile").write_text('FROM .\nSYSTEM "Answer in one word."\nPARAMETER temperature 0\n')

    def start(port):
        for name, value in {"HOME": Path.cwd(), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}.items():
            monkeypatch.setenv(name, str(value))
        return ["ollama", "serve"]

    port = serve(start)
    made = subprocess.run(
        ["ollama", "create", "tuned", "-f", "Modelfile"], cwd="export", capture_output=True, text=True
    )
    assert made.returncode == 0, made.stderr[-300:]
    for colour in ("red", "blue"):
        message = {
            "role": "user",
            "content": "Colour?",
            "images": [base64.b64encode(Path(f"{colour}.png").read_bytes()).decode()],
        }
        asked = {
            "model": "tuned",
            "messages": [message],
            "stream": False,
            "options": {"num_predict": 4, "num_thread": 1},
        }
        reply = requests.post(f"http://127.0.0.1:{port}/api/chat", json=asked, timeout=120).json()
        assert reply.get("message", {}).get("content", "").strip() == colour, reply


def test_the_page_on_serving(two_pictures, serve):
    export_adapter(two_pictures("qwen2_vl"), "mlx", "receipts-model")
    (command,) = re.findall(r"^python (-m mlx_vlm\.server .*)", (DOCS / "serving.md").read_text(), re.MULTILINE)
    assert "--host 127.0.0.1" in command
    port = serve(lambda port: [sys.executable, *shlex.split(command.replace("8080", str(port)))])
    (code,) = examples("serving.md")
    for colour in ("red", "blue"):
        own = code.replace("8080", str(port)).replace("receipt.png", f"{colour}.png").replace("Total?", "Colour?")
        assert run_example(own)["reply"].choices[0].message.content.strip() == colour
