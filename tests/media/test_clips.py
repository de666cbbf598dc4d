"""Video files as phones and cameras write them."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.editing import assert_refused
from support.media import every_frame, greys, moving, number_of, write_clip

from mlx_vlmtrain.media import clips
from mlx_vlmtrain.media.image_sources import FileImage, VideoFile
from mlx_vlmtrain.media.images import image_source, video_source
from mlx_vlmtrain.media.opening import inspect_image, open_frames


def numbers_at(video, wanted):
    return [number_of(frame) for frame in open_frames(video, wanted)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {"g": "8"}),
        ("a.MOV", {"codec": "libx265", "g": "8"}),  # whose groups of frames lean on each other
        ("a.mov", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("a.mkv", {"g": "8"}),
        ("a.webm", {"codec": "libvpx", "g": "8"}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.avi", {"g": "8"}),  # whose stamps are in the order of decoding
        ("a.mpg", {}),  # in which most frames have none
        ("a.mts", {"g": "8"}),
    ],
)
def test_the_frames_that_are_asked_for(name, settings):
    video, wanted = image_source(write_clip(name, greys(50), 30000 / 1001, **settings)), [0, 1, 7, 7, 15, 16, 31, 49]
    info = inspect_image(video)
    assert (info.width, info.height, info.frames) == (64, 48, 50)
    assert info.fps == pytest.approx(29.97, abs=0.01)
    every = every_frame(name)
    np.testing.assert_array_equal(np.stack(list(open_frames(video, wanted))), every[wanted])


@pytest.mark.parametrize(
    ("turn", "undo"),
    [
        ({"degrees": -90}, Image.Transpose.ROTATE_270),  # a phone held upright
        ({"degrees": 90}, Image.Transpose.ROTATE_90),
        ({"degrees": 180}, Image.Transpose.ROTATE_180),
        ({"degrees": 0, "hflip": True}, Image.Transpose.FLIP_LEFT_RIGHT),
    ],
)
def test_a_clip_is_turned_as_a_player_turns_it(turn, undo):
    video = image_source(write_clip("a.mov", moving(64, 48, 3), codec="libx265", turn=turn))
    expected, info = Image.fromarray(every_frame("a.mov")[2]).transpose(undo), inspect_image(video)
    assert (info.width, info.height) == expected.size
    np.testing.assert_array_equal(*open_frames(video, [2]), expected)


def test_a_varying_rate_gives_the_frame_that_is_on_screen_at_each_time():
    times = [*np.arange(30) / 30, *1 + np.arange(10) / 5]  # a second at 30, and two at 5
    video = image_source(write_clip("a.mp4", greys(40), 30, times=times, bf="0", crf="1"))
    info = inspect_image(video)
    assert info.frames / info.fps == pytest.approx(2.9, abs=0.15)
    expected = np.searchsorted(times, (np.arange(info.frames) + 0.5) / info.fps) - 1
    assert numbers_at(video, range(info.frames)) == expected.tolist()
    assert expected[info.frames // 2] > 30  # halfway through the time, and not through the frames


def test_a_burst_in_a_still_recording_keeps_its_frames():
    times = [0, *60 + np.arange(30) / 30, 90]
    write_clip("a.mp4", greys(32), 30, times=times, bf="0", crf="1")
    burst = VideoFile(FileImage(str(Path("a.mp4").resolve())), start=60, end=61)
    assert numbers_at(burst, range(30)) == list(range(1, 31))


def test_a_part_of_a_clip():
    write_clip("a.mp4", greys(50), 10, g="8", crf="1")
    part = VideoFile(FileImage(str(Path("a.mp4").resolve())), start=1.2, end=3)
    assert inspect_image(part).frames == 18
    assert inspect_image(part).digest != inspect_image(image_source("a.mp4")).digest
    assert numbers_at(part, [0, 17]) == [12, 29]
    assert_refused(lambda: inspect_image(VideoFile(part.file, start=6)), "a.mp4#t=6", "lasts 5.0 seconds")


def test_only_the_frames_near_those_that_are_kept_are_decoded(monkeypatch):
    video, decoded = image_source(write_clip("a.mp4", greys(60) * 5, g="10", preset="ultrafast")), []
    monkeypatch.setattr(clips, "next", lambda frames, _: decoded.append(1) or next(frames), raising=False)
    assert len(list(open_frames(video, [0, 150, 299]))) == 3
    assert 3 <= len(decoded) <= 30


@pytest.mark.parametrize(("name", "muxing"), [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_a_truncated_file_is_refused(name, muxing):
    whole = Path(write_clip(name, moving(64, 48, 60), muxing=muxing, g="2")).read_bytes()
    Path(name).write_bytes(whole[: len(whole) * 2 // 3])
    assert_refused(lambda: inspect_image(image_source(name)), f"{name} is truncated", "copy it again")


def test_a_playlist_is_not_followed():
    write_clip("other.mp4", greys(3))
    Path("a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert_refused(lambda: inspect_image(image_source("a.mp4")), "a.mp4", "not a video")


def test_without_pyav_the_fix_is_named(monkeypatch):
    write_clip("a.mp4", greys(3))
    monkeypatch.setitem(sys.modules, "av", None)
    assert_refused(lambda: inspect_image(image_source("a.mp4")), "a.mp4 is a video", "pip install av")


def test_a_list_of_frames():
    assert numbers_at(video_source(greys(5)), [1, 4]) == [1, 4]
    assert inspect_image(video_source(greys(5))).digest != inspect_image(video_source(greys(5)[::-1])).digest
    assert_refused(lambda: inspect_image(video_source([*greys(2), *greys(1, (32, 32))])), "32x32", "first is 64x48")


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_an_hdr_clip_has_the_colours_that_a_player_shows(transfer):
    colours = np.array([[200, 40, 40], [60, 160, 70], [50, 70, 190], [128, 128, 128], [210, 170, 140]])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits, weights = 203 * (colours / 255) ** 2.4 @ to_bt2020.T, np.array([0.2627, 0.6780, 0.0593])
    if transfer == "smpte2084":
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * (nits @ weights / 1000)[:, None] ** (-0.2 / 1.2)
        signal = np.where(scene <= 1 / 12, (3 * scene) ** 0.5, 0.1788 * np.log(np.abs(12 * scene - 0.2847)) + 0.5599)
    luma = signal @ weights
    planes = [64 + 876 * luma, *(512 + 896 * (signal[:, c] - luma) / (2 - 2 * weights[c]) for c in (2, 0))]
    tags = {
        "color_trc": transfer,
        "color_primaries": "bt2020",
        "colorspace": "bt2020nc",
        "x265-params": "log-level=none",
    }
    with av.open("hdr.mov", "w") as container:
        stream = container.add_stream("libx265", 10, tags | {"crf": "5"})
        stream.width, stream.height, stream.pix_fmt = 160, 64, "yuv420p10le"
        frame = av.VideoFrame(160, 64, "yuv420p10le")
        for plane, values in zip(frame.planes, planes):
            line = np.resize(np.repeat(values.round(), plane.width // 5), plane.line_size // 2)
            plane.update(np.tile(line.astype(np.uint16), plane.height).tobytes())
        container.mux(stream.encode(frame)), container.mux(stream.encode())
    (shown,) = open_frames(video_source("hdr.mov"), [0])
    assert np.abs(np.asarray(shown)[32, 16::32] - colours).max() < 16
    assert inspect_image(video_source("hdr.mov")).is_hdr
