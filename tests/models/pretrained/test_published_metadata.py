"""The published configs, templates and indexes resolve, with no weights."""

import json

import pytest
from mlx.utils import tree_flatten
from support.editing import assert_refused, copied
from support.oracle import end_of_turn

from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.data.render import Renderer
from mlx_vlmtrain.media.images import image_source
from mlx_vlmtrain.models.pretrained.pretrained import INDEX_FILE, Pretrained
from mlx_vlmtrain.models.pretrained.weights import build_lazy_network

# Each with its billions of parameters.
INDEXED = {
    "qwen2-vl-2b": 2.21,
    "qwen2-vl-7b": 8.29,
    "qwen2.5-vl-7b": 8.29,
    "derived-qwen2.5-vl-7b-olmocr": 8.29,
    "qwen3-vl-4b": 4.44,
    "qwen3-vl-8b": 8.77,
    "llava-1.5-7b": 7.06,
    "derived-medgemma-4b": 4.3,
}
SIZES = INDEXED | {"qwen2.5-vl-3b": 3.75, "derived-qwen2-vl-7b-ain": 8.29, "qwen3.5-0.8b": 0.85}
SIZES |= {"gemma-3-4b": 4.3, "gemma-4-e2b": 4.8, "gemma-4-26b-a4b": 25.81, "qwen3.8": 27.36}
SIZES |= {"qwen3-vl-30b-a3b": 31.07, "qwen3.5-35b-a3b": 35.11}
# Tokens for a 672 x 448 picture.
TOKENS = {
    **dict.fromkeys(["qwen2-vl-2b", "qwen2-vl-7b", "qwen2.5-vl-3b", "qwen2.5-vl-7b"], 24 * 16),
    **dict.fromkeys(["qwen3-vl-4b", "qwen3-vl-8b", "qwen3.5-0.8b"], 21 * 14),
    "llava-1.5-7b": 576,
    "gemma-3-4b": 256,
    "gemma-4-e2b": 20 * 13,
}


def parameters(pretrained):
    return dict(tree_flatten(build_lazy_network(pretrained).parameters()))


@pytest.mark.parametrize("name", SIZES)
def test_config_gives_the_published_size(shared, name):
    count = sum(tensor.size for tensor in parameters(Pretrained(shared / name)).values())
    assert round(count / 1e9, 2) == SIZES[name]


@pytest.mark.parametrize("name", INDEXED)
def test_index_and_network_name_the_same_tensors(shared, name):
    pretrained = Pretrained(shared / name)
    family, ours = pretrained.family, parameters(pretrained)
    index = json.loads((shared / name / INDEX_FILE).read_text())
    assert sorted(map(family.our_name, index["weight_map"])) == sorted(ours)
    assert {family.their_name(path, "hub") for path in ours} == index["weight_map"].keys()
    assert 2 * sum(tensor.size for tensor in ours.values()) == index["metadata"]["total_size"]


def test_config_of_an_mlx_conversion(shared):
    network = build_lazy_network(Pretrained(shared / "mlx-qwen3.5-9b-8bit"))
    assert network.lm_head.quantization == (64, 8, "affine")
    assert [layer.mixer_name for layer in network.decoder.layers] == (["linear_attn"] * 3 + ["self_attn"]) * 8


@pytest.mark.parametrize("name", [*TOKENS, "derived-qwen2-vl-7b-ain"])
def test_image_settings(shared, name):
    assert Pretrained(shared / name).image_processor.geometry(672, 448, None).tokens == TOKENS.get(name, 24 * 16)


def assert_template_works(pretrained, tiny):
    """With a stand-in vocabulary, since most of the folders have none."""
    renderer = Renderer(
        Pretrained(tiny(pretrained.model_type)).tokenizer, pretrained.template, pretrained.image_processor, [], None
    )
    turns = [Turn("user", (image_source(b"never read"), "What?")), Turn("assistant", ("a cat",))]
    (transcript,) = renderer.transcripts(turns)
    ((start, end),) = transcript.answers
    assert transcript.image_count == 1
    assert transcript.text[start:end].strip() == "a cat" + end_of_turn(pretrained.model_type)


@pytest.mark.parametrize("name", TOKENS)
def test_template(shared, tiny, name):
    assert_template_works(Pretrained(shared / name), tiny)


def test_processor_saved_by_transformers_5(shared, tiny):
    folder = copied(shared / "derived-qwen2-vl-2b-v5-processor")
    folder.chmod(0o755)
    (folder / "config.json").symlink_to(shared / "qwen2-vl-2b" / "config.json")
    assert Pretrained(folder).image_processor.geometry(672, 448, None).tokens == 24 * 16
    assert_template_works(Pretrained(folder), tiny)


def test_published_tokenizer_agrees_with_its_config(shared):
    assert Pretrained(shared / "qwen2-vl-2b").example_builder(4096, 1280).renderer.image_token_id == 151655


@pytest.mark.parametrize(
    ("name", "family"),
    [("gemma-4-e2b-latest", "gemma4"), ("gemma-4-26b-a4b", "gemma4"), ("qwen3.6", "qwen3_5"), ("qwen3.8", "qwen3_5")],
)
def test_an_answer_follows_the_prompt_that_it_is_generated_after(shared, tiny, name, family):
    stand_in = Pretrained(tiny(family))
    renderer = Renderer(
        stand_in.tokenizer, (shared / name / "chat_template.jinja").read_text(), stand_in.image_processor, [], None
    )
    turns = [Turn("user", (image_source(b"never read"), "What?")), Turn("assistant", ("a cat",))]
    turns += [Turn("user", ("Sure?",)), Turn("assistant", ("yes",))]
    found = [
        (item.text[:start], item.text[start:end]) for item in renderer.transcripts(turns) for start, end in item.answers
    ]
    assert found == [(renderer.prompt(turns[:n]).text, turns[n].text + end_of_turn(family)) for n in (1, 3)]


def test_another_programs_quantization_is_refused(shared):
    assert_refused(lambda: Pretrained(shared / "derived-gemma-4-31b-nvfp4"), "--quantization-bits 4")
