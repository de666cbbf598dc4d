"""Other tests are only as strict as the fixtures are faithful and sensitive."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from PIL import ImageOps
from support.oracle import Oracle
from support.rows import picture, ragged_rows, row
from support.templates import TEMPLATES
from support.tiny import EVERY_FAMILY
from transformers.utils.chat_template_utils import render_jinja_template

PUBLISHED = {
    "qwen2_vl": "qwen2-vl-2b/chat_template.json",
    "qwen2_5_vl": "qwen2.5-vl-3b/chat_template.json",
    "qwen3_vl": "qwen3-vl-4b/chat_template.json",
    "qwen3_5": "qwen3.5-0.8b/chat_template.jinja",
    "llava": "llava-1.5-7b/chat_template.jinja",
}


def conversations():
    """Every beginning of several conversations, since a turn may render differently when it is the last."""
    inline = row(" Why? ", "<think>\nHm.\n</think>\n\nBecause. ", ["Sure", "?"], "<think>So.</think> Yes\n")["messages"]
    apart = [turn | {"reasoning_content": " Hm.\n"} for turn in inline]
    strings = [turn | {"content": turn["content"][0]["text"]} for turn in inline]
    for messages in [inline, apart, strings, *(each["messages"] for each in ragged_rows())]:
        start = 2 if messages[0]["role"] == "system" else 1
        yield from (messages[:end] for end in range(start, len(messages) + 1))


def assert_renders_like(family, path):
    published = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    for prompt in [False, True]:
        for thinking in [{}, {"enable_thinking": False}, {"enable_thinking": True}]:
            ours, theirs = (
                render_jinja_template(list(conversations()), chat_template=t, add_generation_prompt=prompt, **thinking)
                for t in [TEMPLATES[family], published]
            )
            assert ours[0] == theirs[0]


@pytest.mark.parametrize("family", PUBLISHED)
def test_template_renders_like_the_published_one(family, shared):
    assert_renders_like(family, shared / PUBLISHED[family])


def test_idefics3_template_renders_like_smolvlms():
    path = hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", "chat_template.json")
    assert_renders_like("idefics3", Path(path))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_loss_depends_on_the_image(family, tiny):
    oracle = Oracle(tiny(family))
    image = picture(140, 84, 1)
    original, swapped, mirrored = (
        oracle.loss([row([each, "What colour is this?"], "red")]).item()
        for each in [image, picture(140, 84, 2), ImageOps.mirror(image)]
    )
    assert abs(swapped - original) > 1e-2
    assert abs(mirrored - original) > 1e-2
