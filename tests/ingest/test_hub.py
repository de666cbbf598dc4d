"""A dataset's card is read as the hub documents it."""

import json

import datasets
import pytest
from support.reader_samples import QA, answers, tree

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.ingest.hub import declared_subset
from mlx_vlmtrain.ingest.in_memory import class_names


def with_card(**header):
    files = {f"{name}.jsonl": QA | {"answer": name} for name in "ab"}
    return tree(files | {"README.md": f"---\n{json.dumps(header)}\n---".replace('"configs"', "configs")})


@pytest.mark.parametrize(
    ("data_files", "expected"),
    [
        ("a.jsonl", ["a"]),
        (["a.jsonl", "b.jsonl"], ["a", "b"]),
        ({"train": "b.jsonl", "test": "a.jsonl"}, ["b"]),
        ([{"split": "test", "path": "a.jsonl"}, {"split": "train", "path": ["b.*"]}], ["b"]),
    ],
)
def test_each_way_to_give_data_files(data_files, expected):
    assert answers(read(with_card(configs=[{"data_files": data_files}]))) == expected


@pytest.mark.parametrize(
    "configs",
    [
        [{"data_files": [{"split": "train", "path": "a.jsonl"}] * 2}],
        [{"data_files": [{"path": "a.jsonl"}]}],
        [{"data_files": "a.jsonl"}, {"config_name": "b", "data_files": "b.jsonl", "default": True}],
    ],
)
def test_a_card_that_is_unclear_is_refused(configs):
    with pytest.raises(InputError, match=r"README\.md"):
        read(with_card(configs=configs))


def test_class_names_are_those_that_datasets_wrote(tmp_path):
    label = datasets.ClassLabel(names=["cat", "dog"])
    features = datasets.Features(
        one=label,
        several=datasets.List(label),
        large=datasets.LargeList(label),
        struct={"kind": label, "kinds": datasets.List(label), "area": datasets.Value("int32")},
        objects=datasets.List({"category": label}),
    )
    datasets.info.DatasetInfosDict(default=datasets.DatasetInfo(features=features)).write_to_directory(tmp_path)
    card = tmp_path / "README.md"
    card.write_text(card.read_text().replace("---", "---\nconfigs: [{data_files: a.jsonl}]", 1))
    found = declared_subset(tmp_path, ReadOptions(), "data").class_names
    assert found == class_names(features) and len(found) == 6
