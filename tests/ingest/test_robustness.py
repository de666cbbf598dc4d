"""No input ends in a traceback, and input past the limits is refused in little memory."""

import contextlib
import json
import struct
import subprocess
import sys
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.reader_samples import PNG, QA, answers, chat, encoded, outline, write

from mlx_vlmtrain.data.conversation import Place
from mlx_vlmtrain.errors import InputError, RowError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.media.images import image_source
from mlx_vlmtrain.media.opening import inspect_image, open_image

# Nothing here can reach the network: readers open no images, and random bytes are never taken for an address.
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)

COLUMNS = "messages conversations texts image images image_1 question answer answers history prompt completion label"
KEYS = "role content from value type text image image_url url bytes path weight user assistant answer"
WORDS = ["user", "assistant", "system", "text", "image", "<image>", "a.png", "data:,", "[{", '["a"]', "\ud800", ""]
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(WORDS)
cells = st.recursive(
    leaves | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)
columns = st.dictionaries(st.sampled_from(COLUMNS.split()), cells, max_size=3)
rows = columns | columns.map(QA.__or__) | st.builds(chat, cells, cells, images=cells) | cells
edits = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=3)), max_size=4)


def edited(data, changes):
    for at, length, new in changes:
        at %= len(data) + 1
        data = data[:at] + new + data[at + length :]
    return data


def check(data, prompt=None):
    source = read(data, ReadOptions(prompt=prompt))
    for row in source.rows:
        assert any(turn.is_target and turn.text.strip() for turn in row.turns)
        "".join(turn.text for turn in row.turns).encode()
    return source


@quick
@given(st.lists(rows, max_size=3), st.integers(0, 3), st.sampled_from([None, "Q"]))
def test_any_rows(data, at, prompt):
    """Whatever its neighbours are, a sound row is read, and every other row is accounted for."""
    at = min(at, len(data))
    data = [*data[:at], chat("Q", "A", image="a.png"), *data[at:]]
    source = check(data, prompt)
    assert sorted(item.where for item in (*source.rows, *source.bad)) == [Place(row=i + 1) for i in range(len(data))]
    (sound,) = (row for row in source.rows if row.where.row == at + 1)
    assert outline(sound) == [("user", "<a.png>", "Q"), ("assistant", "A")]


@pytest.fixture(scope="module")
def samples():
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([QA] * 2), sink)
    table = 'image,question,answer\na.png,"Q, é",A\n'
    texts = [table, json.dumps([QA, chat("Q", "A")], indent=1), f"{json.dumps(QA)}\n" * 2, json.dumps({"d": [QA]})]
    return [b"", sink.getvalue().to_pybytes(), table.encode("utf-16"), *(text.encode() for text in texts)]


@quick
@given(sample=st.integers(0, 6), changes=edits, name=st.sampled_from(["d.csv", "d.json", "d.jsonl"]))
def test_any_file(tmp_path, samples, sample, changes, name):
    with contextlib.suppress(InputError):
        check(write(tmp_path / name, edited(samples[sample], changes)))


@pytest.mark.parametrize("name", ["d.csv", "d.json", "d.jsonl"])
def test_the_files_are_sound_before_their_edits(tmp_path, samples, name):
    found = [answers(check(write(tmp_path / name, sample))) for sample in samples[1:]]
    assert found == [["A"] * count for count in (2, 1, 1, 2, 2, 1)]


@quick
@given(st.binary(max_size=12).filter(lambda junk: not set(junk) & set(b"\r\n")))
def test_junk_in_one_line_costs_no_other(tmp_path, junk):
    sound = json.dumps(QA | {"answer": "é" * 12}, ensure_ascii=False).encode() + b"\n"
    file = write(tmp_path / "d.jsonl", sound * 9 + b"{" + junk + b"\n" + sound)
    source = read(file, ReadOptions(encoding="utf-8"))
    assert [row.turns[1].text for row in source.rows] == ["é" * 12] * 10
    assert [str(bad.where) for bad in source.bad] == ["d.jsonl:10"]


@quick
@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"]), edits)
def test_an_image_that_passes_inspection_opens(form, changes):
    try:
        source = image_source(edited(encoded(Image.new("RGB", (9, 5), "red"), form), changes))
        info = inspect_image(source)
    except RowError:
        assert changes
        return
    assert open_image(source).size == (info.width, info.height)


CAPPED = """
import pathlib, resource, sys
import psutil
from mlx_vlmtrain.media.images import image_source
from mlx_vlmtrain.media.opening import open_image
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.errors import InputError

if sys.platform == "linux":  # macOS does not enforce it
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20),) * 2)
options = ReadOptions(encoding="utf-8")
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        print(open_image(image_source(path)) if path.suffix == ".png" else read(path, options).bad[0])
    except InputError as error:
        print(error)
"""


def test_refusals_under_a_memory_cap(tmp_path):
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + PNG[24:29]
    write(tmp_path / "1.png", PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])
    for name, start in {"2.png": PNG, "3.jsonl": '{"a": "', "4.json": '[{"a": "', "5.csv": "question,answer\n"}.items():
        with write(tmp_path / name, start).open("ab") as file:
            file.write(b"x" * 8192)
            file.truncate(2 << 30)  # sparse
    write(tmp_path / "6.jsonl", '{"a": [' + "[]," * 10_000_000 + "[]]}")
    write(tmp_path / "7.json", "[" * 200_000)
    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True, timeout=60)
    expected = ["175 megapixels", "1,024 MB", "64 MB", "64 MB", "64 MB", "JSON values", "levels deep"]
    lines = result.stdout.splitlines()
    assert [words for words, line in zip(expected, lines) if words in line] == expected, result
