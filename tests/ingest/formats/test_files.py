import csv
import json
import shutil
import subprocess
import sys
import unicodedata

import datasets
import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from support.reader_samples import PNG, QA, answers, chat, jsonl, outline, write

from mlx_vlmtrain.data.conversation import Place
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.media.opening import open_image

CELLS = ["007", "1,50", "None", "NA", "café €", 'two\n"lines"']
TABLE = "image{0}question{0}answer\n" + "".join(f'a.png{{0}}Q{{0}}"{c.replace(chr(34), chr(34) * 2)}"\n' for c in CELLS)
ASK = ReadOptions(prompt="Q")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
def test_tables_as_they_are_saved(tmp_path, encoding, delimiter):
    body = "Receipts, March\n\n" + TABLE.format(delimiter).replace("question", " QUESTION ") + delimiter * 2 + "\n"
    source = read(write(tmp_path / "d.csv", body.replace("\n", "\r\n").encode(encoding)))
    assert answers(source) == CELLS
    assert str(source.rows[0].where) == "d.csv:4"
    assert ("Windows-1252" in source.description) == (encoding == "cp1252")
    assert ("semicolons" in source.description) == (delimiter == ";")


def test_broken_table_rows(tmp_path):
    body = 'question,answer\nQ,"a\nb"\nQ,1,50\nQ\nQ,é\nQ,ü\nQ,@\nQ,"open\nQ,A\n'.encode().replace(b"@", b"\xff")
    limit = csv.field_size_limit()
    source = read(write(tmp_path / "d.csv", body), ReadOptions(encoding="utf-8"))
    found = [(str(bad.where)[6:], bad.kind) for bad in source.bad]
    assert found == [("4", "broken CSV"), ("5", "no answer"), ("8", "invalid text"), ("9", "broken CSV")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", ["d.json", "d.jsonl", "d.txt"])
@pytest.mark.parametrize(
    "dump",
    [
        json.dumps,
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: "[\n" + ",\n".join(map(json.dumps, rows)) + ",\n]",
        lambda rows: "\n".join(map(json.dumps, rows)),
        lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
        lambda rows: json.dumps({"version": 1, "data": rows}, indent=1),
        lambda rows: json.dumps({key: {str(i): row[key] for i, row in enumerate(rows)} for key in QA}),
    ],
)
def test_json_by_content(tmp_path, name, dump):
    assert answers(read(write(tmp_path / name, dump([QA | {"answer": cell} for cell in CELLS])))) == CELLS


def test_array_rows_keep_their_lines_across_chunks(tmp_path):
    rows = [QA | {"answer": "x" * (1_100_000 if i == 5 else 900) + str(i)} for i in range(1500)]
    source = read(write(tmp_path / "d.json", json.dumps(rows, indent=1)))
    assert answers(source) == [row["answer"] for row in rows]
    assert [str(row.where) for row in source.rows] == [f"d.json:{2 + 5 * i}" for i in range(1500)]


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("d.jsonl", "", "no rows"),
        ("d.csv", "question,answer\n", "no rows"),
        ("d.csv", "answer,question,Answer\n1,2,3", "two columns"),
        ("d.json", '[\n{"question": "Q",\n "answer" "A"}]', "d.json:3: .* column 11"),
        ("d.json", f"[{json.dumps(QA)},", "ends inside"),
        ("d.json", '{"images": [], "annotations": []}', "COCO"),
        ("d.xlsx", b"PK\x03\x04", "damaged"),
        ("d.parquet", b"PAR1 and no more", "damaged"),
    ],
)
def test_faults_of_a_whole_file(tmp_path, name, body, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / name, body))


def test_places_are_spelled_and_sorted_as_the_rows_lie():
    places = {
        "row 3": Place(row=3),
        "c.json image 7": Place("c.json", row=2, image_id="7"),
        "c.json image 10": Place("c.json", row=3, image_id="10"),
        "cat/1.png": Place("cat/1.png"),
        "d.json:9": Place("d.json", 9),
        "d.json:9 (row 2)": Place("d.json", 9, 2),
        "d.json:10": Place("d.json", 10),
        "train row 3": Place("train", row=3),
    }
    assert [f"{place}" for place in sorted(reversed(places.values()))] == list(places)


def test_rows_that_share_a_line_are_numbered(tmp_path):
    source = read(write(tmp_path / "d.json", json.dumps([QA, QA])))
    assert [str(row.where) for row in source.rows] == ["d.json:1", "d.json:1 (row 2)"]


def test_plain_files_do_not_import_datasets(tmp_path):
    jsonl(tmp_path / "train.jsonl", QA)
    write(tmp_path / "val.csv", "question,answer\nQ,A")
    write(tmp_path / "README.md", "---\nlicense: mit\n---")
    script = "import sys; from mlx_vlmtrain.ingest import read; read('.'); sys.exit('datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_json_features_keep_their_numbers():
    rows = [{"question": "Q", "answer": answer} for answer in ({"total": 0.3}, "text")]
    assert answers(read(datasets.Dataset.from_list(rows, on_mixed_types="use_json"))) == ['{"total": 0.3}', "text"]


@pytest.mark.parametrize(
    ("configs", "message"),
    [("[{data_files: ../d.jsonl}]", "outside its folder"), ("[{data_dir: /}]", "outside"), ("[7]", "cannot be read")],
)
def test_faults_of_a_card(tmp_path, configs, message):
    write(tmp_path / "README.md", f"---\nconfigs: {configs}\n---\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def labelled(*labels):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    return datasets.Dataset.from_list([{"image": {"bytes": PNG, "path": None}, "label": i} for i in labels], features)


def test_arrow_in_every_form(tmp_path, monkeypatch):
    dataset = labelled(0, 0, 1).select([2, 0])
    dataset.to_parquet(tmp_path / "d.parquet")
    dataset.save_to_disk(tmp_path / "one")
    both = datasets.DatasetDict(train=dataset, val=labelled(0), test=labelled(-1))
    both.save_to_disk(tmp_path / "both")
    assert answers(read(dataset.to_iterable_dataset(), ASK)) == ["dog", "cat"]
    monkeypatch.setattr(Image.Image, "load", None)  # readers open no images
    for data in (dataset, tmp_path / "d.parquet", tmp_path / "one", both, tmp_path / "both"):
        source = read(data, ASK)
        assert answers(source) == ["dog", "cat"]
        assert source.rows[0].images[0].read() == PNG
    assert answers(source.validation) == ["cat"]
    assert read(both, ReadOptions(prompt="Q", split="test")).bad[0].kind == "no answer"


def test_arrow_and_pandas_give_the_same_messages():
    row = chat([{"type": "image"}, {"type": "text", "text": "Q"}], [{"type": "text", "text": "7"}], images=["a.png"])
    mixed = chat(row["messages"][0]["content"], "7", images=["a.png"])
    dataset = datasets.Dataset.from_list([row])
    for data in (dataset, dataset.to_pandas(), datasets.Dataset.from_list([mixed], on_mixed_types="use_json")):
        assert outline(read(data).rows[0]) == [("user", "<a.png>", "Q"), ("assistant", "7")]


@pytest.mark.parametrize("form", ["{}.jsonl", "{}/metadata.jsonl", "data/{}-00000-of-00001.jsonl", "shop_{}.jsonl"])
def test_splits(tmp_path, form):
    for split in ("train", "test"):
        jsonl(tmp_path / form.format(split), QA | {"answer": split})
    assert read(tmp_path).validation is None
    assert answers(read(tmp_path, validation=True)) == ["test"]
    jsonl(tmp_path / form.format("valid"), QA | {"answer": "valid"})
    source = read(tmp_path)
    assert (answers(source), answers(source.validation)) == (["train"], ["valid"])
    assert answers(read(tmp_path, validation=True)) == ["valid"]
    assert answers(read(tmp_path, ReadOptions(split="test"), validation=True)) == ["test"]
    with pytest.raises(InputError, match="no split 'other'"):
        read(tmp_path, ReadOptions(split="other"))


def test_folders_made_on_a_mac(tmp_path):
    cafe = unicodedata.normalize("NFD", "café")
    for name in (f"{cafe}/é 1.JPG", f"{cafe}/._é 1.JPG", "test/b.png", ".DS_Store", "__MACOSX/c.png", "loose.png"):
        write(tmp_path / "images" / name, PNG)
    source = read(tmp_path / "images", ASK)
    assert [row.turns[1].text for row in source.rows] == ["café", "test"]
    assert [str(bad.where) for bad in source.bad] == ["loose.png"]
    source = read(jsonl(tmp_path / "d.jsonl", QA | {"image": "images\\café\\é 1.JPG"}))
    assert open_image(source.rows[0].images[0]).size == (4, 2)


def test_captions_without_partners_are_reported(tmp_path):
    for name, content in {"a.png": PNG, "a.txt": "A\r\n", "b.png": PNG, "c.txt": "C", "README.txt": "R"}.items():
        write(tmp_path / name, content)
    assert [(str(bad.where), bad.kind) for bad in read(tmp_path, ASK).bad] == [
        ("b.png", "no answer"),
        ("c.txt", "missing image"),
    ]


CARD = """---
configs:
- config_name: pets
  data_files:
  - {split: train, path: pets/train-*}
  - {split: val, path: pets/val-*}
  - {split: test, path: pets/test-*}
- config_name: codes
  data_files: codes.csv
---
"""


def test_hub_datasets(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    write(remote / "README.md", CARD)
    write(remote / "codes.csv", "image,answer\na.png,007")
    write(remote / "a.png", PNG)
    write(remote / "loader.py", "raise SystemExit")
    for split, label in (("train", 0), ("val", 1), ("test", 1)):
        labelled(label).to_parquet(write(remote / f"pets/{split}-00000-of-00001.parquet", ""))

    def snapshot_download(repo, repo_type, **patterns):
        if repo != "someone/pets":
            raise OSError("404")
        names = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
        for name in filter_repo_objects(names, **patterns):
            shutil.copy(remote / name, write(cache / name, ""))
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    source = read("someone/pets", ReadOptions(prompt="Q", subset="pets"))
    assert (answers(source), answers(source.validation)) == (["cat"], ["dog"])
    assert not list(cache.rglob("test-*"))
    source = read("someone/pets", ReadOptions(prompt="Q", subset="codes"))
    assert (answers(source), source.rows[0].images[0].read()) == (["007"], PNG)
    assert not (cache / "loader.py").exists()
    for name, message in {"someone/pets": "'pets', 'codes'", "someone/else": "404", "my/d.csv": "not exist"}.items():
        with pytest.raises(InputError, match=message):
            read(name)


def test_joined_tables_repeat_their_header(tmp_path):
    source = read(write(tmp_path / "d.csv", "question,answer\nQ,A\n" * 2))
    assert (answers(source), "1 repeated header" in source.description) == (["A", "A"], True)


def test_rows_under_their_ids(tmp_path):
    assert answers(read(write(tmp_path / "d.json", json.dumps({"x": QA, "y": QA | {"answer": "B"}})))) == ["A", "B"]


def test_only_shards_are_joined(tmp_path):
    for name in ("part-1", "part-2"):
        jsonl(tmp_path / f"{name}.jsonl", QA | {"answer": name})
    assert answers(read(tmp_path)) == ["part-1", "part-2"]
    jsonl(tmp_path / "other.jsonl", QA)
    with pytest.raises(InputError, match="several data files"):
        read(tmp_path)


def test_parquet_rows_past_the_limit(tmp_path, monkeypatch):
    datasets.Dataset.from_list([QA | {"answer": "x" * 2000}]).to_parquet(tmp_path / "d.parquet")
    monkeypatch.setattr("mlx_vlmtrain.system.limits.MAX_PACKED_ROW_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "d.parquet")
