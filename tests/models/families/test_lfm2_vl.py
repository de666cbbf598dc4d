"""What is particular to LFM2-VL: its resizing, tiles, boxes and optional parts."""

import json

import numpy as np
import pytest
import torch
from support.editing import copied, edit_json
from support.families.lfm2_vl import without_torchvision
from support.oracle import Oracle
from support.ours import losses
from support.rows import picture, ragged_rows

from mlx_vlmtrain import load
from mlx_vlmtrain.data.boxes import Box
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.data.render import Renderer
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.exporting.gguf import recipe_for
from mlx_vlmtrain.media.image_sources import FileImage
from mlx_vlmtrain.media.resizing import resized
from mlx_vlmtrain.models.families.lfm2_vl.processing import Lfm2ImageProcessor
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained

PUBLISHED = {"tile_size": 512, "min_image_tokens": 64, "max_image_tokens": 256, "encoder_patch_size": 16}
SIZES = [*np.exp(np.random.default_rng(0).uniform(0, 9, (300, 2))).astype(int).tolist(), (1024, 1024), (2048, 1024)]


def image_processor_with(folder, **settings):
    pretrained = Pretrained(folder)
    config, own = pretrained.config, pretrained.image_settings
    config.vision_config.patch_size = 16
    return Lfm2ImageProcessor(config, own._replace(values=PUBLISHED | settings))


def their_sizes(width, height, **settings):
    """Of each crop, and the grid."""
    processor = without_torchvision("lfm2_vl.image_processing_lfm2_vl", "Lfm2VlImageProcessor")(**settings)
    names = ["downsample_factor", "min_tiles", "max_tiles", "max_pixels_tolerance", *PUBLISHED]
    layout = {name: getattr(processor, name) for name in names}
    layout |= {} if processor.do_image_splitting else {"min_tiles": 1, "max_tiles": 1}
    is_split, rows, columns, *whole = processor._get_split_layout(height, width, **layout)
    return ([(512, 512)] * rows * columns + [tuple(whole)], (rows, columns)) if is_split else ([tuple(whole)], (0, 0))


def sizes(geometry):
    return [(crop.height, crop.width) for crop in geometry.crops], geometry.grid


@pytest.mark.parametrize(("resample", "mode"), [(2, "bilinear"), (3, "bicubic")])
def test_resizing_is_pytorchs_to_the_last_bit(resample, mode):
    for before, after in [((140, 84), (96, 64)), ((33, 50), (128, 96)), ((900, 40), (16, 40)), ((1, 1), (32, 32))]:
        image = picture(*before)
        planes = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        expected = torch.nn.functional.interpolate(planes, after[::-1], mode=mode, antialias=True)[0].permute(1, 2, 0)
        np.testing.assert_array_equal(resized(image, *after, resample), expected)


def test_tiles_and_thumbnails_have_transformers_sizes(tiny):
    image_processor = image_processor_with(tiny("lfm2_vl"))
    assert [sizes(image_processor.geometry(*size, None)) for size in SIZES] == [their_sizes(*size) for size in SIZES]


@pytest.mark.parametrize("budget", [1, 40, 300, 800, 1280])
def test_a_budget_is_kept_and_changes_only_what_it_must(tiny, budget):
    image_processor = image_processor_with(tiny("lfm2_vl"))
    for size in SIZES:
        own, geometry = image_processor.geometry(*size, None), image_processor.geometry(*size, budget)
        assert 1 <= geometry.tokens <= budget
        assert geometry == own or own.tokens > budget
    assert sizes(image_processor.geometry(2000, 1500, budget)) == their_sizes(
        2000, 1500, **image_processor.budget_settings(budget)
    )


@pytest.mark.parametrize(
    "settings", [{"tile_size": 500}, {"encoder_patch_size": 14}, {"max_tiles": 1}, {"min_tiles": "2"}, {"resample": 0}]
)
def test_image_settings_that_cannot_be_followed_are_named(tiny, settings):
    with pytest.raises(InputError, match=rf"preprocessor_config\.json .*{next(iter(settings))}"):
        image_processor_with(tiny("lfm2_vl"), **settings).geometry(100, 100, None)


def test_optional_parts_give_transformers_loss(tiny):
    folder = tiny("lfm2_vl", tied=False, layer_norm=False, conv_bias=True, pooling_head=True, use_thumbnail=False)
    rows = ragged_rows()[1:2]
    assert losses(load(folder), rows).mean() == pytest.approx(Oracle(folder).loss(rows).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("vocabulary", "written"),
    [
        (65536, {"label": "cat", "bbox": [0.2, 0.1, 0.625, 1]}),
        (128000, {"bbox_2d": [200, 100, 625, 1000], "label": "cat"}),
    ],
)
def test_each_generation_has_its_own_boxes(tiny, vocabulary, written):
    folder = copied(tiny("lfm2_vl"))
    edit_json(folder / "config.json", "text_config", vocab_size=vocabulary)
    image_processor = Pretrained(folder).image_processor
    text = image_processor.box_style.write([Box("cat", (0.2, 0.1, 0.625, 1))], image_processor.geometry(64, 64, None))
    assert json.loads(text) == [written]


def test_gguf_is_refused_for_a_bias_that_llama_cpp_lacks(tiny):
    folder = copied(tiny("lfm2_vl"))
    edit_json(folder / "config.json", "text_config", conv_bias=True)
    with pytest.raises(InputError, match=r"GGUF.*conv_bias"):
        recipe_for(Pretrained(folder)).decoder_keys()


@pytest.mark.parametrize("name", ["lfm2.5-vl-450m", "lfm2.5-vl-3b"])
def test_published_templates_write_what_the_tiny_one_does(shared, tiny, name):
    own = Pretrained(tiny("lfm2_vl"))
    published = Renderer(
        own.tokenizer, (shared / name / "chat_template.jinja").read_text(), own.image_processor, [], None
    )
    turns = [Turn("user", (FileImage(""), "What?")), Turn("assistant", ("a cat",))] * 2
    for conversation in (turns, [Turn("system", ("Be brief.",)), *turns]):
        assert published.transcripts(conversation) == own.renderer.transcripts(conversation)
