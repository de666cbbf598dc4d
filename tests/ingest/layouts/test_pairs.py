import csv
import json

import datasets
import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import httpx
from PIL import Image
from support.reader_samples import QA, chat, jsonl, outline

from mlx_vlmtrain import TrainConfig, load, lora
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, RowKind, read

PAIRS = ReadOptions(row_kind=RowKind.PREFERENCE)
PAIR = {"image": "a.png", "prompt": "Q", "chosen": "A", "rejected": "B"}


def messages(*contents):
    return chat(*contents)["messages"]


def reply(content):
    return [{"role": "assistant", "content": content}]


def parts(text):
    return [{"type": "text", "text": text}]


LAYOUTS = {
    "strings": {"prompt": "Q", "chosen": "A", "rejected": "B"},
    "beside an answer": {"question": "Q", "answer": "other", "chosen": "A", "rejected": "B"},
    "trl": {"prompt": messages(parts("Q")), "chosen": reply(parts("A")), "rejected": reply(parts("B"))},
    "implicit": {"chosen": messages("Q", "A"), "rejected": messages("Q", "B")},
    "repeated": {"prompt": "Q", "chosen": messages("Q", "A"), "rejected": messages("Q", "B"), **chat("Q", "A")},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "A"},
        "rejected": {"from": "gpt", "value": "B"},
    },
    "alpaca": {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
    "swift": {"query": "Q", "response": "A", "rejected_response": "B"},
    "swift messages": chat("Q", "A", rejected_response="B"),
    "swift both": chat("Q", "A", rejected_messages=messages("Q", "B")),
}


def saved(row, form, folder):
    path = folder / f"d.{form}"
    if form == "parquet":
        datasets.Dataset.from_list([row]).to_parquet(path)
    elif form == "csv":
        with path.open("w") as file:
            csv.writer(file).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    else:
        path.write_text(json.dumps([row] if form == "json" else row))
    return path


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_file_type(tmp_path, layout, form):
    for images in ([], ["a.png"], ["a.png", "b.png"]):
        path = saved(LAYOUTS[layout] | {"images": images}, form, tmp_path)
        (row,) = read(path, PAIRS).rows
        assert outline(row) == [("user", *(f"<{name}>" for name in images), "Q"), ("assistant", "A")]
        assert (row.rejected.parts, row.rejected.is_target) == (("B",), True)
    assert "--algorithm dpo" in read(path).bad[0].fix


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": messages("<image>H", "h", "<image>Q", "A"), "rejected": messages("<image>H", "h", "<image>Q", "B")},
        {"query": "<image>Q", "response": "A", "rejected_response": "B", "history": [["<image>H", "h"]]},
        chat("<image>H", "h", "<image>Q", chosen="A", rejected="B"),
    ],
)
def test_earlier_answers_are_only_context(row):
    (pair,) = read([row | {"images": ["a.png", "b.png"]}], PAIRS).rows
    assert outline(pair)[::2] == [("user", "<a.png>", "H"), ("user", "<b.png>", "Q")]
    assert [turn.is_target for turn in pair.turns] == [False, False, False, True]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"rejected": "A "}, "the same"),
        (PAIR | {"rejected": ""}, "no rejected answer"),
        (PAIR | {"chosen": None}, "is empty"),
        (PAIR | {"rejected": ["B", "C"]}, "several rejected"),
        (PAIR | {"rejected": reply([{"type": "image", "image": "b.png"}, *parts("B")])}, "rejected answer holds an"),
        (PAIR | {"chosen": reply([{"type": "image"}, *parts("A")])}, "chosen answer holds an image"),
        (PAIR | {"rejected_images": ["b.png"]}, "differ before"),
        (PAIR | {"prompt": messages("Q", "C")}, "already ends with an answer"),
        ({"chosen": messages("Q", "A"), "rejected": messages("R", "B")}, "differ at turn 1"),
        ({"chosen": messages("Q", "A"), "rejected": messages("Q", "A", "R", "B")}, "differ at turn 2"),
        ({"chosen": messages("Q", "A"), "rejected": messages("Q")}, "does not end with an answer"),
        ({"chosen": "A", "rejected": "B"}, "question is empty"),
    ],
)
def test_bad_pairs(row, cause):
    source = read([PAIR, row], PAIRS)
    assert [str(bad.where) for bad in source.bad] == ["row 2"]
    assert cause in source.bad[0].cause


def test_sides_under_other_names():
    options = ReadOptions({"chosen": "good", "rejected": "poor"}, prompt="Q", row_kind=RowKind.PREFERENCE)
    (row,) = read([{"image": "a.png", "good": "A", "poor": "B"}], options).rows
    assert (row.turns[0].text, row.turns[1].text, row.rejected.text) == ("Q", "A", "B")


@pytest.mark.parametrize(
    ("row", "algorithm", "advice"), [(PAIR, "sft", "dpo"), (QA, "dpo", "sft"), (QA, "orpo", "sft")]
)
def test_the_wrong_kind_of_rows_names_the_flag(tiny, tmp_path, capsys, row, algorithm, advice):
    data = jsonl(tmp_path / "d.jsonl", row, row)
    flags = ["--model", str(tiny("qwen2_vl")), "--data", str(data), "--algorithm", algorithm, "--skip-bad-rows"]
    assert run_command(lora.command, flags) == 2
    assert f"--algorithm {advice}" in capsys.readouterr().err


def test_evaluation_takes_either_kind(tiny):
    Image.new("RGB", (56, 56)).save("a.png")
    model = load(tiny("qwen2_vl"))
    model.add_adapters(TrainConfig())
    evaluation = model.evaluate([PAIR, QA], TrainConfig(algorithm="dpo"), max_tokens=1)
    assert [prediction.references for prediction in evaluation.predictions] == [("A",), ("A",)]


@pytest.mark.parametrize(
    "error", [httpx.ConnectError, httpx.ReadTimeout, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled]
)
def test_a_hub_dataset_while_offline(monkeypatch, error):
    def snapshot_download(*arguments, **options):
        raise error("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(InputError, match=r"someone/pairs .*no route.*HF_HUB_OFFLINE"):
        read("someone/pairs")
