"""What is particular to PaddleOCR-VL: its files, its boxes, and a tower that mlx-vlm cuts up in another way."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.editing import copied, edit_json, edit_tensors
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import losses, tuned
from support.rows import ragged_rows

from mlx_vlmtrain import Collator, export_adapter, load
from mlx_vlmtrain.adapters.tuning import trained_tensors
from mlx_vlmtrain.data.boxes import Box
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.data.render import Renderer
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained
from mlx_vlmtrain.models.pretrained.weights import build_lazy_network

ITEM = ragged_rows()[1]


def logits(model):
    return np.array(model.network.head(model.network(Collator(model)([ITEM]))))


def logits_in_mlx_vlm(folder):
    ((inputs, first),) = Oracle(folder).turns(ITEM)
    return mlx_vlm_logits(folder, inputs, "adapter")[first - 1 : -1]


def test_a_flat_config_gives_the_published_size(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "paddleocr_vl", "tie_word_embeddings": false}')
    network = build_lazy_network(Pretrained(tmp_path))
    assert round(sum(tensor.size for _, tensor in tree_flatten(network.parameters())) / 1e9, 2) == 0.91


def test_tensors_that_nothing_reads_are_passed_over(tiny):
    folder, names = copied(tiny("paddleocr_vl")), ("head.probe", "embeddings.packing_position_embedding.weight")
    unused = {f"visual.vision_model.{name}": mx.ones((2, 64)) for name in names}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | unused)
    np.testing.assert_array_equal(losses(load(folder), [ITEM]), losses(load(tiny("paddleocr_vl")), [ITEM]))


def test_an_export_names_no_code_that_it_lacks(tiny):
    folder = copied(tiny("paddleocr_vl"))
    edit_json(folder / "preprocessor_config.json", image_processor_type="SiglipImageProcessor")
    tuned(folder).save_adapter("adapter")
    export_adapter("adapter", "hf", "hf")
    assert not [file for file in Path("hf").glob("*config.json") if "auto_map" in file.read_text()]
    assert '"PaddleOCRVLImageProcessor"' in Path("hf/preprocessor_config.json").read_text()


def test_dora_on_part_of_the_towers_attention(tiny):
    folder = tiny("paddleocr_vl")
    model = tuned(folder, train_type="dora", train_vision=True, target_modules=["k_proj", "v_proj"])
    model.save_adapter("adapter")
    np.testing.assert_allclose(logits(model), logits_in_mlx_vlm(folder), atol=1e-3)
    saved, read = (trained_tensors(own.network) for own in (model, load(adapter_path="adapter")))
    assert saved.keys() == read.keys() and all(mx.array_equal(saved[name], read[name]) for name in saved)


@pytest.mark.parametrize("rank", [4, 6])
def test_an_adapter_that_mlx_vlm_trained_on_its_joined_layer(tiny, rank):
    folder = tiny("paddleocr_vl")
    tuned(folder, train_vision=True, lora_rank=rank, target_modules=["qkv"]).save_adapter("adapter")
    edit_tensors(
        "adapter/adapters.safetensors",
        lambda tensors: {
            name: 0.05 * mx.random.normal((64, rank) if name.endswith("_a") else (rank, 192), key=mx.random.key(0))
            for name in tensors
        },
    )
    np.testing.assert_allclose(logits(load(adapter_path="adapter")), logits_in_mlx_vlm(folder), atol=1e-3)


def test_boxes_are_four_corners_after_the_text(tiny):
    image_processor = Pretrained(tiny("paddleocr_vl")).image_processor
    style, geometry = image_processor.box_style, image_processor.geometry(56, 56, None)

    def marks(*numbers):
        return "".join(f"<|LOC_{number}|>" for number in numbers)

    boxes = [Box("a < b", (0.1, 0.2, 0.5, 1.0)), Box("dot", (0.3, 0.4, 0.3, 0.4))]
    text = f"a < b{marks(100, 200, 500, 200, 500, 1000, 100, 1000)}\ndot{marks(300, 400) * 4}"
    assert style.write(boxes, geometry) == text
    assert style.parse(f"{text}\ncut short{marks(1, 2)}", geometry) == boxes
    slanted = f"<|TEXT_START|>up<|TEXT_END|><|LOC_BEGIN|>{marks(10, 30, 80, 20, 90, 50, 20, 60)}<|LOC_END|>"
    assert style.parse(slanted * 2, geometry) == [Box("up", (0.01, 0.02, 0.09, 0.06))] * 2


def test_marks_of_tables_and_boxes_are_trained_as_single_tokens(tiny):
    pretrained, marks = Pretrained(tiny("paddleocr_vl")), ["<fcel>", "<nl>", "<|LOC_7|>"]
    pretrained.tokenizer.add_tokens(marks, special_tokens=True)
    renderer = Renderer(pretrained.tokenizer, pretrained.template, pretrained.image_processor, [], None)
    (transcript,) = renderer.transcripts([Turn("user", ("OCR:",)), Turn("assistant", ("".join(marks),))])
    sequence = renderer.tokenize(transcript, [])
    assert pretrained.tokenizer.convert_ids_to_tokens(sequence.ids[sequence.is_target]) == [*marks, "</s>"]
