"""The install says plainly where it cannot work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_vlmtrain.system import platforms

ROOT = Path(__file__).resolve().parents[2]
APPLE, INTEL = "Darwin Kernel Version 23.0.0: RELEASE_ARM64_T6000", "Darwin Kernel Version 23.0.0: RELEASE_X86_64"


@pytest.mark.parametrize(
    ("system", "machine", "kernel", "macos", "words"),
    [
        ("Darwin", "arm64", APPLE, "14.0", None),
        ("Darwin", "arm64", APPLE, "26.2", None),
        ("Linux", "x86_64", "", "", None),
        ("Darwin", "arm64", APPLE, "13.6.1", "This is macOS 13.6.1"),
        ("Darwin", "x86_64", APPLE, "10.16", "Rosetta"),
        ("Darwin", "x86_64", INTEL, "14.5", "Intel processor"),
        ("Windows", "AMD64", "", "", "WSL"),
    ],
)
def test_each_machine_gets_its_own_reason(monkeypatch, system, machine, kernel, macos, words):
    for name, value in {"system": system, "machine": machine, "version": kernel, "mac_ver": (macos,)}.items():
        monkeypatch.setattr(platforms.platform, name, lambda value=value: value)
    refusal = platforms.refusal()
    assert refusal is None if words is None else words in refusal and "macOS 14 or later" in refusal


@pytest.mark.parametrize("command", [["bash", "scripts/setup.sh"], [sys.executable, "setup.py"]], ids=["script", "pip"])
def test_the_install_stops_with_the_reason(command):
    for name in ("scripts/setup.sh", "setup.py", "mlx_vlmtrain/system/platforms.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name)
    Path("sitecustomize.py").write_text("import platform\nplatform.system = lambda: 'FreeBSD'\n")
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTHON": sys.executable}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode and "This is FreeBSD" in done.stderr and "Traceback" not in done.stderr
    assert not Path(".venv").exists()
