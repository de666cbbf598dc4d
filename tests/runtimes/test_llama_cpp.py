"""GGUF exports, run by llama.cpp. scripts/test_runtimes.sh installs it."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.oracle import Oracle
from support.ours import tuned
from support.rows import picture, row

from mlx_vlmtrain import Collator, export_adapter
from mlx_vlmtrain.exporting.gguf.recipes import RECIPES

FAMILIES = list(RECIPES)
# Options of `tiny`. llama.cpp takes some sizes for granted, and stretches a table of positions in its own way.
SIZES = {
    "qwen2_5_vl": {"window": 112},
    "qwen3_vl": {"positions": 196},
    "qwen3_5": {"positions": 196},
}
# Of a square picture that neither program resizes, if not 224 px.
SIDES = {
    "idefics3": 96,
}
TEXT = "What colour is this picture?\n\nIt is 12 red cats, café ✓ and a blue dog"
EXACT = ["-t", "1", "-c", "512", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]


def llama(program, *words):
    done = subprocess.run([f"llama-{program}", "-m", "gguf/model.gguf", *words], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def their_logits():
    llama("debug", "-p", TEXT, "--no-escape", "--save-logits", "--logits-output-dir", "logits", *EXACT)
    (tokens,), (logits,) = Path("logits").glob("*-tokens.bin"), Path("logits").glob("*model.bin")
    return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)


def fused_logits(folder):
    """From the `hf` export, whose loss other tests hold to ours."""
    oracle = Oracle(folder)
    inputs = oracle.tokenizer([TEXT], return_tensors="pt")
    return inputs["input_ids"][0].tolist(), oracle._forward(dict(inputs))[-1].detach().numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_text_gives_the_same_tokens_and_logits(tiny, family):
    tuned(tiny(family), train_type="dora").save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    (tokens, logits), (our_tokens, ours) = their_logits(), fused_logits(export_adapter("adapter", "hf", "hf").path)
    assert tokens == our_tokens
    assert np.abs(logits - ours).max() < 1e-3 < 0.1 < np.abs(fused_logits(tiny(family))[1] - ours).max()


def test_eight_bits_stay_close(tiny):
    tuned(tiny("qwen2_vl")).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf", quantization_bits=8)
    ours = fused_logits(export_adapter("adapter", "hf", "hf").path)[1]
    assert 0 < np.linalg.norm(their_logits()[1] - ours) < 0.05 * np.linalg.norm(ours)


def ask(image, *flags):
    words = ["--mmproj", "gguf/mmproj.gguf", "--image", image, "-p", "Colour?", "-n", "4", "--temp", "0"]
    return llama("mtmd-cli", *words, "--jinja", "--no-warmup", "--verbose", *EXACT, *flags)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_gives_the_same_features(tiny, family, monkeypatch):
    """At a size that neither program resizes. The first token has attended to all the others."""
    model = tuned(tiny(family, **SIZES.get(family, {})), train_vision=True)
    image = picture(*[SIDES.get(family, 224)] * 2)
    image.save("a.png"), model.save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    ours = np.array(model.network.image_features(Collator(model, cache=False)([row([image, "Q"], "A")])))[0].ravel()
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    first, last = re.findall(r"Token 0 \(\w+ 16 values\):(.*)", ask("a.png").stderr)[:2]
    theirs = np.array(re.findall(r"(?<![\d.])-?\d+\.\d{6}", first + last), float)
    np.testing.assert_allclose(theirs, [*ours[:16], *ours[-16:]], atol=0.01)  # its GELU is a table of float16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tuned_model_tells_two_pictures_apart(two_pictures, family):
    export_adapter(two_pictures(family), "gguf", "gguf")
    assert [ask(f"{colour}.png").stdout.strip() for colour in ("red", "blue")] == ["red", "blue"]


def test_a_large_picture_keeps_to_the_runs_budget(tiny):
    tuned(tiny("qwen2_vl"), max_image_tokens=16).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    picture(448, 448).save("a.png")
    (flag,) = re.findall(r"--image-max-tokens \d+", Path("gguf/README.md").read_text())
    assert re.findall(r"n_tokens_batch = (\d+)", ask("a.png", *flag.split()).stderr) == ["16"]
