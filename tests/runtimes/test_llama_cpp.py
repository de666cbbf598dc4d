"""GGUF exports, run by llama.cpp. scripts/test_runtimes.sh installs it."""

import base64
import re
import subprocess
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import requests
import torch
from support.editing import copied, edit_tensors
from support.oracle import Oracle
from support.ours import tuned
from support.rows import picture, row
from support.tiny import EVERY_FAMILY

from mlx_vlmtrain import Collator, export_adapter
from mlx_vlmtrain.models.families import registry

FAMILIES = [family for family in EVERY_FAMILY if registry.FAMILIES.find(family.partition("-")[0]).gguf_recipe]
# Options of `tiny`. llama.cpp takes some sizes for granted, and stretches a table of positions in its own way.
SIZES = {
    "mistral3": {"tower_theta": 10_000.0},
    "qwen2_5_vl": {"window": 112},
    "qwen3_vl": {"positions": 196},
    "qwen3_vl_moe": {"positions": 196, "dense_layers": 0},
    "qwen3_5": {"positions": 196},
    "qwen3_5_moe": {"positions": 196},
}
# Of a square picture that neither program resizes, if not 224 px.
SIDES = {
    "lfm2_vl": 64,
    "mistral3": 112,
    "idefics3": 96,
    "gemma3": 64,
    **dict.fromkeys(["gemma4", "gemma4-dense", "gemma4-moe"], 128),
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


def with_tabled_gelu(oracle):
    """llama.cpp looks GELU up in a table of float16, which alone moves a Gemma's logits by 2e-3."""
    for module in oracle.model.modules():
        if type(module).__name__ == "GELUTanh":
            module.register_forward_hook(lambda own, inputs, _: own.forward(inputs[0].half().float()).half().float())
    return oracle


def fused_logits(folder):
    """From the `hf` export, whose loss other tests hold to ours."""
    oracle = with_tabled_gelu(Oracle(folder))
    opening = "<bos>" if oracle.family.startswith("gemma") else ""  # as in every prompt of theirs
    inputs = oracle.tokenizer([opening + TEXT], return_tensors="pt")
    return inputs["input_ids"][0].tolist(), oracle.forward(dict(inputs))[-1].detach().numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_text_gives_the_same_tokens_and_logits(tiny, family):
    base = tiny(family, **SIZES.get(family, {}))
    tuned(base, train_type="dora").save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    (tokens, logits), (our_tokens, ours) = their_logits(), fused_logits(export_adapter("adapter", "hf", "hf").path)
    assert tokens == our_tokens
    assert np.abs(logits - ours).max() < 1e-3 < 0.1 < np.abs(fused_logits(base)[1] - ours).max()


def test_mistral_small_gives_the_same_logits(tiny):
    tuned(tiny("mistral3", small=True, **SIZES["mistral3"])).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    ours = fused_logits(export_adapter("adapter", "hf", "hf").path)[1]
    assert np.abs(their_logits()[1] - ours).max() < 1e-3


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4-moe"])
def test_tuned_experts_are_fused_into_a_quantized_base(tiny, family):
    base = tiny(family, **SIZES.get(family, {}))
    tuned(base, quantization_bits=4, target_modules=["experts"]).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    ours = fused_logits(export_adapter("adapter", "hf", "hf").path)[1]
    assert np.abs(their_logits()[1] - ours).max() < 1e-3


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5_moe", "gemma4", "lfm2_vl", "paddleocr_vl", "glm_ocr"])
def test_eight_bits_stay_close(tiny, family):
    tuned(tiny(family)).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf", quantization_bits=8)
    ours = fused_logits(export_adapter("adapter", "hf", "hf").path)[1]
    assert 0 < np.linalg.norm(their_logits()[1] - ours) < 0.05 * np.linalg.norm(ours)


def with_shared_bounds(folder):
    """llama.cpp clips in place, which is right when the products that read one input have the same bounds for it."""

    def first(name):
        return re.sub(r"\.[kv](_proj\.input_m)", r".q\1", name).replace("up_proj.input_m", "gate_proj.input_m")

    folder = copied(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: {name: tensors[first(name)] for name in tensors})
    return folder


def flags_of_the_card():
    return re.findall(r"--temp 0 (.*)\\", Path("gguf/README.md").read_text())[0].split()


def ask(image):
    words = ["--mmproj", "gguf/mmproj.gguf", "--image", image, "-p", "Colour?", "-n", "4", "--temp", "0"]
    return llama("mtmd-cli", *words, "--jinja", "--no-warmup", "--verbose", *EXACT, *flags_of_the_card())


def whole_answer(image):
    """On a busy machine the program can end before its printing thread has. A blank line follows a whole answer."""
    printed = (ask(image).stdout for _ in range(5))
    return next(text for text in printed if text.endswith("\n\n")).strip()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_gives_the_same_features(tiny, family, monkeypatch):
    """At a size that neither program resizes. The first token has attended to all the others."""
    base = tiny(family, **SIZES.get(family, {}))
    model = tuned(with_shared_bounds(base) if family == "gemma4" else base, train_vision=True)
    image = picture(*[SIDES.get(family, 224)] * 2)
    image.save("a.png"), model.save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    if family == "glm_ocr":  # b9222 has a norm after the patch embedding, as GLM-4V does
        tower = model.network.tower
        arrange = tower.arrange
        monkeypatch.setattr(
            type(tower), "arrange", lambda _, grid, order: arrange(mx.fast.rms_norm(grid, None, 1e-5), order)
        )
    ours = np.array(model.network.image_features(Collator(model, cache=False)([row([image, "Q"], "A")])))[0].ravel()
    if family.startswith("gemma4"):  # b9222 has the norm after the projection, which its pull request 23822 corrects
        ours /= np.sqrt(np.mean(ours**2))
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    first, last = re.findall(r"Token 0 \(\w+ 16 values\):(.*)", ask("a.png").stderr)[:2]
    theirs = np.array(re.findall(r"(?<![\d.])-?\d+\.\d{6}", first + last), float)
    np.testing.assert_allclose(theirs, [*ours[:16], *ours[-16:]], atol=0.01)  # its GELU is a table of float16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tuned_model_tells_two_pictures_apart(two_pictures, family):
    export_adapter(two_pictures(family, **SIZES.get(family, {})), "gguf", "gguf")
    assert [whole_answer(f"{colour}.png") for colour in ("red", "blue")] == ["red", "blue"]


@pytest.mark.parametrize(
    ("family", "budget", "tokens"),
    [("qwen2_vl", 16, 16), ("paddleocr_vl", 16, 16), ("glm_ocr", 16, 16), ("idefics3", 16, 4), ("gemma4", 70, 64)],
)
def test_a_large_picture_keeps_to_the_runs_budget(tiny, family, budget, tokens):
    tuned(tiny(family), max_image_tokens=budget).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    picture(448, 448).save("a.png")
    assert re.findall(r"n_tokens_batch = (\d+)", ask("a.png").stderr) == [str(tokens)]


def as_llama_cpp_reads_gemma4(oracle, inputs):
    """b9222 has the norm after the projection, and lets a picture's tokens look ahead in every layer of every kind."""
    model = oracle.model.model
    model.embed_vision.register_forward_hook(lambda _, __, x: x * x.square().mean(-1, keepdim=True).rsqrt())
    is_image = inputs["mm_token_type_ids"][0].bool()
    back = torch.arange(len(is_image))[:, None] - torch.arange(len(is_image))
    seen = (back >= 0) | (is_image[:, None] & is_image)
    masks = {"full_attention": seen, "sliding_attention": seen & (back < model.config.text_config.sliding_window)}
    model.language_model.register_forward_pre_hook(
        lambda _, words, named: (words, named | {"attention_mask": {k: v[None, None] for k, v in masks.items()}}),
        with_kwargs=True,
    )


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_vl_moe",
        "qwen3_5_moe",
        "gemma3",
        "gemma4",
        "gemma4-dense",
        "gemma4-moe",
        "lfm2_vl",
        "mistral3",
        "paddleocr_vl",
        "glm_ocr",
    ],
)
def test_the_server_reads_a_conversation_as_we_do(tiny, serve, family):
    base = tiny(family, **SIZES.get(family, {}))
    tuned(with_shared_bounds(base) if family == "gemma4" else base).save_adapter("adapter")
    export_adapter("adapter", "gguf", "gguf")
    image = picture(224, 168) if "ocr" in family else picture(*[SIDES.get(family, 224)] * 2)
    image.save("a.png")
    files = ["-m", "gguf/model.gguf", "--mmproj", "gguf/mmproj.gguf", "--jinja", *EXACT, *flags_of_the_card()]
    port = serve(lambda port: ["llama-server", *files, "--no-warmup", "--host", "127.0.0.1", "--port", str(port)])
    url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Colour?"}]
    if family == "paddleocr_vl":  # whose template puts the picture first all the same
        content.reverse()
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    asked = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    asked["grammar"] = "root ::= [a-z]+"  # half a character would come without log-probabilities
    while (reply := requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=asked)).status_code == 503:
        time.sleep(0.1)  # still loading

    oracle = Oracle(export_adapter("adapter", "hf", "hf").path)
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    inputs = oracle.encode([system, row([image, "Colour?"], "red")["messages"][0]], [image], True)
    assert reply.json()["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    if family.startswith("gemma4"):
        as_llama_cpp_reads_gemma4(oracle, inputs)
    if family == "glm_ocr":  # b9222 has a norm after the patch embedding
        oracle.model.model.visual.patch_embed.register_forward_hook(
            lambda _, __, x: torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-5)
        )
    ours = oracle.forward(inputs)[-1].log_softmax(-1).detach().numpy()
    likeliest = reply.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    theirs = {token["id"]: token["logprob"] for token in likeliest}
    np.testing.assert_allclose(list(theirs.values()), ours[list(theirs)], atol=0.01)
