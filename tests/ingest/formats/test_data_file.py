import pytest
from support.reader_samples import PNG, answers, warnings, write

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

OTHER_SCRIPTS = {
    "cp1251": "рыжая кошка",
    "shift_jis": "これは猫です",
    "gbk": "这是一只猫",
    "cp1254": "ödenecek tutar ığş",
}
OTHER_SCRIPTS |= {"cp1250": "do zapłaty żółć"}


def table(folder, answer, encoding, rows_before=0):
    return write(folder / "d.csv", ("question,answer\n" + "Q,A\n" * rows_before + f"Q,{answer}").encode(encoding))


def caption(folder, answer, encoding):
    write(folder / "a.png", PNG)
    return write(folder / "a.txt", answer.encode(encoding)).parent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("answer", ["café", "año", "£5", "10 × 5", "Straße", "wait…", "OTTO é"])
def test_one_accent(tmp_path, answer, encoding):
    for data in (table(tmp_path / "table", answer, encoding), caption(tmp_path / "captions", answer, encoding)):
        source = read(data, ReadOptions(prompt="Q"))
        assert answers(source) == [answer]
        assert ("read as" in source.description) == (not encoding.startswith("utf-8")) and not warnings(source)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_comes_late(tmp_path, encoding):
    path = write(tmp_path / "d.csv", ("question,answer\n" + f"Q,{'a' * 9999}\n" * 300 + "Q,café").encode(encoding))
    assert answers(read(path))[-1] == "café"


@pytest.mark.parametrize(("encoding", "answer"), OTHER_SCRIPTS.items())
def test_a_code_page_is_detected_and_its_words_are_shown(tmp_path, encoding, answer):
    source = read(table(tmp_path, answer, encoding))
    assert answers(source) == [answer]
    assert answer.split()[-1] in warnings(source) and "--encoding" in warnings(source)


@pytest.mark.parametrize(("encoding", "answer"), [*OTHER_SCRIPTS.items(), ("mac_roman", "café"), ("cp1252", "1 × 5")])
def test_a_code_page_that_is_named_needs_no_warning(tmp_path, encoding, answer):
    for data in (table(tmp_path / "table", answer, encoding), caption(tmp_path / "captions", answer, encoding)):
        source = read(data, ReadOptions(prompt="Q", encoding=encoding))
        assert (answers(source), warnings(source)) == ([answer], "")


def test_a_stray_nul_costs_only_its_row(tmp_path):
    source = read(table(tmp_path, "caf\0é\nQ,é", "utf-8"))
    assert ([row.turns[1].text for row in source.rows], source.bad[0].kind) == (["é"], "invalid text")


def test_bytes_that_do_not_fit_the_named_encoding(tmp_path):
    options = ReadOptions(prompt="Q", encoding="utf-8")
    (bad,) = read(table(tmp_path / "table", "café", "cp1252", rows_before=1), options).bad
    assert (str(bad.where), "0xE9" in bad.cause) == ("d.csv:3", True)
    assert read(caption(tmp_path / "captions", "café", "cp1252"), options).bad[0].kind == "invalid text"
    assert answers(read(table(tmp_path, "café", "utf-8-sig"), options)) == ["café"]


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ("utf-8", "klingon", "not a text encoding"),
        ("utf-8", "base64", "not a text encoding"),
        ("utf-8-sig", "cp1252", "marked as another"),
        ("utf-16", "utf-8", "marked as another"),
        ("utf-8", "utf-32", r"d\.csv is not valid text"),
    ],
)
def test_a_wrong_name(tmp_path, saved, given, message):
    with pytest.raises(InputError, match=message):
        read(table(tmp_path, "café", saved), ReadOptions(encoding=given))
