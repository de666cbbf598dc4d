"""Label a large folder in a real browser, and write how soon each next picture shows and how the memory moves."""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Browser, Page, expect, sync_playwright

PICTURES, SIZE, CLASSES = 10_000, (1600, 1200), ("red", "green", "blue")
KEYS, PACE = 200, 0.3  # seconds between keys, which is faster than anyone labels
# Gives the milliseconds from the next key until its label is saved, and the frame with the next picture is drawn.
TIMER = """() => { window.timed = new Promise((done) => {
    let pressed;
    addEventListener("keydown", (event) => (pressed = event.timeStamp), { once: true, capture: true });
    const stage = document.getElementById("stage");
    new MutationObserver(async (_, observer) => {
        observer.disconnect();
        await stage.firstChild.ready;
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - pressed)));
    }).observe(stage, { childList: true });
}) }"""


def write_pictures(folder: Path) -> None:
    """Sixty pictures, each in many files that differ in their last bytes, so that no cache takes two for one."""
    folder.mkdir()
    rng, files = np.random.default_rng(0), []
    for number in range(60):
        pixels = rng.integers(0, 128, (90, 120, 3)) + 127 * np.eye(3, dtype=int)[number % 3]
        Image.fromarray(pixels.astype(np.uint8)).resize(SIZE).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    for number in range(PICTURES):
        (folder / f"{number}.jpg").write_bytes(files[number % 60] + str(number).encode())


@contextmanager
def opened(browser: Browser, flags: list[str]) -> Iterator[tuple[Page, psutil.Process, float]]:
    began, words = time.monotonic(), [sys.executable, "-m", "mlx_vlmtrain.review", *flags, "--choices", *CLASSES]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | {"BROWSER": "true"}) as server:
        try:
            with browser.new_page(viewport={"width": 1280, "height": 720}) as page:
                page.goto(server.stdout.readline().strip())
                page.locator("#stage img").evaluate("(picture) => picture.ready")
                yield page, psutil.Process(server.pid), time.monotonic() - began
        finally:
            server.terminate()


def timed_keys(page: Page, count: int) -> str:
    times = []
    for _ in range(count):
        key = str(1 + int(page.inner_text("#name").removesuffix(".jpg")) % 3)
        page.evaluate(TIMER)
        page.keyboard.press(key)
        times.append(page.evaluate("timed"))
        time.sleep(max(PACE - times[-1] / 1000, 0))
    return "median {:.0f} ms, 95% within {:.0f} ms, slowest {:.0f} ms".format(*np.percentile(times, [50, 95, 100]))


def memory(server: psutil.Process) -> str:
    tabs = [own for own in psutil.Process().children(recursive=True) if "--type=renderer" in " ".join(own.cmdline())]
    sizes = (sum(own.memory_info().rss for own in group) / 1e6 for group in ([server], server.children(), tabs))
    return "server {:.0f} MB, model {:.0f} MB, browser's tabs {:.0f} MB".format(*sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_pictures(photos := args.folder / "photos")
    flags = ["--data", str(photos), "--model", args.model, "--cache-dir", str(args.folder / "cache")]
    result = {}
    expect.set_options(timeout=900_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with opened(browser, [*flags, "--max-image-tokens", "64"]) as (page, server, seconds):
            result["from the command to the first picture"] = f"{seconds:.1f} s"
            result["a key, while features are computed"] = timed_keys(page, KEYS)
            result[f"memory after {KEYS} labels"] = memory(server)
            for count in (3 * KEYS, 5 * KEYS):
                timed_keys(page, 2 * KEYS)
                result[f"memory after {count} labels"] = memory(server)
            page.click("#train")
            expect(page.locator("#progress")).to_contain_text("Checking")
            time.sleep(30)
            result["a key, while a round trains"] = timed_keys(page, KEYS)
            expect(page.locator("#train")).to_have_text("Stop")
        rows = (f"photos/{number}.jpg,{CLASSES[number % 3]}\n" for number in range(PICTURES - 1000))
        (many := args.folder / "many.csv").write_text("".join(["image,answer\n", *rows]))
        with opened(browser, [*flags, "--labels", str(many)]) as (page, _, seconds):
            result["to the first picture, with 9,000 labels"] = f"{seconds:.1f} s"
            result["a key, with 9,000 labels"] = timed_keys(page, KEYS)
    shutil.rmtree(photos)
    (args.folder / "result.json").write_text(json.dumps(result))
