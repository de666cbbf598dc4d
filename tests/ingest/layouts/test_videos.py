import shutil
from pathlib import Path

import pytest
from support.reader_samples import PNG, QA, chat, jsonl, outline, tree, warnings, write

from mlx_vlmtrain.api.answering import _turns
from mlx_vlmtrain.data.conversation import Resize
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.media.image_sources import FrameList, VideoFile

MP4 = b"\0\0\0\x18ftypisom and the rest of a clip"
ASKED = {"question": "Q", "answer": "A"}
TEXT, BARE = {"type": "text", "text": "Q"}, {"type": "video"}


def only(data, **options):
    source = read([data] if isinstance(data, dict) else data, ReadOptions(**options))
    assert (source.bad, warnings(source)) == ([], "")
    return source.rows[0]


def part(**keys):
    return chat([BARE | keys, TEXT], "A")


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"video": "a.mp4"},
        ASKED | {"Videos": '["a.mp4"]', "image": None},
        ASKED | {"video": "a.mp4", "videos": ["./a.mp4"]},
        ASKED | {"video": {"bytes": None, "path": "a.mp4"}},
        ASKED | {"video": "https://example.org/a.mp4?key=1"},
        chat("<video>\nQ", "A", videos=["a.mp4"]),
        chat("<video>Q", "A", file_name="a.mp4"),
        chat("<|vision_start|><|video_pad|><|vision_end|>Q", "A", video="a.mp4"),
        chat("<|video|>Q", "A", video="a.mp4"),
        chat("<video 1>Q", "A", video="a.mp4"),
        chat("<video>a.mp4</video>Q", "A", video="a.mp4"),
        part() | {"videos": ["a.mp4"]},
        part(video=None, text=None) | {"videos": ["a.mp4"]},
        part(video="a.mp4"),
        part(video="a.mp4", fps=1) | {"videos": ["a.mp4"]},
        part(url="a.mp4"),
        part(path="a.mp4"),
        part(type="video_url", video_url={"url": "a.mp4"}),
        chat([{"video": "a.mp4"}, {"text": "Q"}], "A"),
    ],
)
def test_ways_to_give_one_video(row):
    found = only(row)
    assert outline(found) == [("user", "<a.mp4>", "Q"), ("assistant", "A")]
    assert isinstance(found.images[0], VideoFile)


@pytest.mark.parametrize("column", ["video", "footage", "image"])
@pytest.mark.parametrize("cell", [MP4, [MP4], {"bytes": MP4, "path": "a.mp4"}])
def test_embedded_videos(column, cell):
    (video,) = only(ASKED | {column: cell}).images
    assert (type(video), video.read()) == (VideoFile, MP4)


def test_each_kind_fills_its_own_placeholders():
    media = {"images": ["1.png", "2.png"], "videos": ["a.mp4", "b.gif"]}
    row = only(chat("<video><image>Q", "A", "<image>\nR\n<video>", "B", **media))
    assert outline(row)[::2] == [("user", "<a.mp4>", "<1.png>", "Q"), ("user", "<2.png>", "R", "<b.gif>")]
    assert outline(only(QA | {"video": "a.mp4"}))[0] == ("user", "<a.png>", "<a.mp4>", "Q")
    turn = only(chat([TEXT, BARE | {"max_pixels": 9}], "A", image="a.png", video="a.mp4")).turns[0]
    assert turn.sizes == (None, Resize(None, None, None, 9))
    row = only(chat("Q<image>", "A", video="a.mp4"), columns={"image": "video"})
    assert outline(row)[0] == ("user", "Q", "<a.mp4>")


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"video": ["f/1.png", "f/2.png", "f/10.png"]},
        ASKED | {"videos": [["f/1.png", "f/2.png", "f/10.png"]]},
        ASKED | {"video": "f"},
        part(video=["f/1.png", "f/2.png", "f/10.png"]),
    ],
)
def test_frames(row):
    tree({"f/1.png": None, "f/2.png": None, "f/10.png": None, "f/._1.png": "x"})
    (video,) = only(jsonl(Path("data/train.jsonl"), row).parent).images
    assert isinstance(video, FrameList)
    assert [Path(frame.name).stem for frame in video.frames] == ["1", "2", "10"]


def test_timing_and_unread_keys():
    timing = {"fps": "0.5", "video_start": 1, "video_end": 2.5}
    for row in (part(video="a.mp4", **timing), part(**timing) | {"video": "a.mp4"}):
        (video,) = only(row).images
        assert (video.fps, video.start, video.end) == (0.5, 1, 2.5)
    assert only(ASKED | {"video": "a.mp4", "video_start": 3}).images[0].start == 3
    assert only(part(video=[PNG, PNG], sample_fps=4)).images[0].fps == 4
    rows = [part(video="a.mp4", nframes=8), part(video_url={"url": "a.mp4", "total_pixels": 9})]
    assert "'nframes', 'total_pixels'" in warnings(read(rows))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<video><video><image>", "A", video="a.mp4", image="a.png"), "1 video for 2 placeholders"),
        (chat("<video><image><image>", "A", video="a.mp4", image="a.png"), "1 image for 2 placeholders"),
        (chat("<image>Q", "A", video="a.mp4"), "--columns image=video"),
        (part() | {"image": "a.png"}, "0 videos for 1 placeholder"),
        (part(video="a.mp4") | {"video": "b.mp4"}, "b.mp4"),
        (ASKED | {"video": "a.mp4", "videos": ["b.mp4"]}, "different videos"),
        (part(video="a.mp4", fps=0), "fps is 0"),
        (part(video="a.mp4", fps=True), "fps is True"),
        (part(video="a.mp4", fps=1, sample_fps=2), "differ"),
        (part(video="a.mp4", video_start="nan"), "video_start is 'nan'"),
        (part(video="a.mp4", video_start=2, video_end=1), "after the start"),
        (part(video="a.mp4", max_pixels=-1), "max_pixels is -1"),
        (part(video=["1.png"], video_end=1), "list of frames"),
        (part(video=[]), "empty list"),
        (ASKED | {"video": "."}, "folder with no pictures"),
        (ASKED | {"video": "a.mp4", "audio": "a.wav"}, "has 'audio'"),
        (ASKED | {"video": "a.mp4", "rejected_videos": ["b.mp4"]}, "the same videos"),
    ],
)
def test_bad_rows(row, message):
    assert message in str(read([QA, row]).bad[0])


def test_rows_that_do_without_a_video():
    assert outline(only(QA | {"video": "a.mp4"}, ignore=["video"]))[0] == ("user", "<a.png>", "Q")
    assert outline(only(ASKED | {"scan": "a.png", "video": ""}))[0] == ("user", "<a.png>", "Q")
    source = read([chat("What is <video> for?", "A")])
    assert source.rows[0].turns[0].text == "What is <video> for?"
    assert "trained as text" in warnings(source)


@pytest.mark.parametrize("cells", [{"footage": "clips/a.mp4"}, {"video": "a"}, {"video_id": "a"}, {"clip": "a.mp4"}])
def test_clips_are_found_under_other_names(cells):
    folder = tree({"clips/a.mp4": MP4, "train.jsonl": cells | {"move": "left"}})
    row = only(folder, prompt="Q")
    assert outline(row) == [("user", "<a.mp4>", "Q"), ("assistant", "left")]
    assert row.images[0].read() == MP4


def test_a_column_that_is_named_or_not_found():
    assert isinstance(only(ASKED | {"take": "a.bin"}, columns={"video": "take"}).images[0], VideoFile)
    assert "--columns video=take" in warnings(read([ASKED | {"take": "a.mp4"}]))
    with pytest.raises(InputError, match="is a video"):
        read(write(Path("a.mp4"), MP4))


@pytest.mark.parametrize(("feature", "content"), [("Video", MP4), ("Pdf", b"%PDF-1.7")])
def test_hugging_face_features_are_not_decoded(feature, content):
    import datasets

    rows = datasets.Dataset.from_list([ASKED | {feature.lower(): {"bytes": content, "path": None}}])
    rows = rows.cast_column(feature.lower(), getattr(datasets, feature)())
    rows.to_parquet("d.parquet")
    for data in (rows, rows.to_iterable_dataset(), "d.parquet"):
        (shown,) = only(data).images
        assert (shown.read(), isinstance(shown, VideoFile)) == (content, feature == "Video")


def test_a_hub_table_brings_the_clips_that_it_names(monkeypatch):
    import huggingface_hub
    import pyarrow as pa
    import pyarrow.parquet as pq

    card = "---\nconfigs:\n- config_name: default\n  data_files: data/train-*\n---\n"
    remote = tree({"README.md": card, "clips/a.mp4": MP4}, "remote")
    table = pa.Table.from_pylist([ASKED | {"video": {"bytes": None, "path": "clips/a.mp4"}}])
    pq.write_table(table, write(remote / "data/train-0.parquet", ""))

    def snapshot_download(repo, repo_type, **patterns):
        names = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            shutil.copy(remote / name, write(Path("cache", name), ""))
        return "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert not only("someone/clips", ignore=["video"]).images
    assert not Path("cache/clips").exists()
    assert only("someone/clips").images[0].read() == MP4


def test_a_chat_prompt_takes_videos_beside_images():
    prompt = [{"role": "user", "content": [BARE, BARE, {"type": "image"}, TEXT]}]
    (turn,) = _turns(prompt, ["a.png"], ["a.mp4", ["1.png", "2.png"]], None)
    assert [type(image).__name__ for image in turn.images] == ["VideoFile", "FrameList", "FileImage"]
