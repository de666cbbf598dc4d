"""Videos in a run: budgets, the caches, the adapter, the summary and the report."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.editing import assert_refused
from support.media import moving, write_clip
from support.ours import assert_close, batch_of, frozen_batch, loss_and_gradients, losses, train, tuned
from support.rows import picture

from mlx_vlmtrain import Collator, TrainConfig, Trainer, load
from mlx_vlmtrain.cli import generate, run_command
from mlx_vlmtrain.media import clips
from mlx_vlmtrain.media.images import video_source
from mlx_vlmtrain.models.families.idefics3.processing import in_words


def asked(item, question="What is this?", answer="a cat"):
    return {"image": item, "question": question, "answer": answer}


def clip(seed, count=30, size=(84, 56)):
    return write_clip(f"{seed}.mp4", moving(*size, count, seed), preset="ultrafast")


def checked(folder, rows, **settings):
    return Trainer(folder, rows, TrainConfig(val_fraction=0, **settings)).check()


def test_a_run_decodes_each_clip_once_and_its_adapter_keeps_the_budget(tiny, monkeypatch, capsys):
    decoded, frames_of = [], clips.frames_of
    monkeypatch.setattr(
        clips, "frames_of", lambda video, wanted: decoded.append(len(wanted)) or frames_of(video, wanted)
    )
    rows = [asked(clip(1)), asked(picture(56, 56)), asked(None, "How many?")]
    held_out = [asked(clip(2)), asked(picture(56, 56, 3))]
    settings = {"epochs": 2, "video_fps": 3, "max_video_tokens": 100, "report_rows": 2}
    trainer = train(tiny("qwen2_vl"), rows, val_data=held_out, **settings)
    assert decoded.count(8) == 2  # the strips have 6
    assert 'class="strip"' in Path("run/report.html").read_text()

    record = json.loads(Path("run/adapter_config.json").read_text())["mlx_vlmtrain"]
    assert (record["video_fps"], record["max_video_tokens"]) == (3, 100)
    assert Collator(load(adapter_path="run"))(rows[:1]).image_offsets == (0, 4 * 6)
    assert Collator(load(adapter_path="run", video_fps=2))(rows[:1]).image_offsets == (0, 3 * 6)
    capsys.readouterr()
    assert (
        run_command(
            generate.command, ["--adapter-path", "run", "--video", "2.mp4", "--prompt", "?", "--max-tokens", "3"]
        )
        == 0
    )
    expected = trainer.model.generate("?", videos=["2.mp4"], max_tokens=3)
    assert capsys.readouterr().out.strip() == expected
    assert trainer.model.predict([asked("2.mp4", "?")], max_tokens=3)[0]["answer"] == expected


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4-dense"])
def test_questions_about_one_video_share_it(tiny, family):
    model, video = tuned(tiny(family)), clip(1)
    rows = [asked(video), asked(clip(2)), asked(video, "How many?")]
    (expected, theirs), (loss, ours) = (
        loss_and_gradients(model, batch_of(model, rows, share)) for share in (False, True)
    )
    assert len(batch_of(model, rows, True).packing.images) == 2
    assert loss == pytest.approx(expected, abs=1e-5)
    assert_close(ours, theirs)
    base = load(tiny(family))
    np.testing.assert_allclose(base.target_losses(frozen_batch(base, rows)), losses(base, rows), atol=1e-4)


def test_the_summary_tells_of_videos_and_shows_one(tiny):
    rows = [asked(clip(1, 100, (280, 280))), asked(clip(2))]
    summary = checked(tiny("qwen2_vl"), rows, max_video_tokens=200)
    assert (summary.videos["count"], summary.videos["with_fewer_frames"]) == (2, 1)
    assert summary.videos["tokens"]["max"] == 3 * 64
    assert "1.mp4, gives 6 frames of 10.0 s, at 0.0, 1.6, 3.3, 5.0, 6.6, 8.3 s." in summary.text()
    assert "<|video_pad|>×192" in summary.text()
    assert len(set(re.findall(r"38;5;(\d+)", summary.text(color=True)))) > 10
    assert 'class="strip"' in summary._repr_html_()


def test_a_video_shrinks_to_fit_the_row_and_that_is_said(tiny):
    rows = [asked(clip(1, 60, (280, 280)))]
    summary = checked(tiny("qwen2_vl"), rows, max_seq_length=450)
    assert 256 < summary.length["max"] <= 450 and summary.changes["rows_with_shrunk_images"] == 1
    assert_refused(lambda: checked(tiny("qwen2_vl"), rows, max_seq_length=200), "--max-seq-length")


def test_every_frame_of_a_list_is_used(tiny):
    rows = [asked(video_source(moving(64, 64, 5)))]
    text = "".join(text for text, _ in checked(tiny("qwen3_vl"), rows, video_fps=0.5).sample)
    assert re.findall(r"<([\d.]+) seconds>", text) == ["1.0", "5.0", "8.0"]


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3"])
def test_other_families_refuse_a_video_by_name(tiny, family):
    assert_refused(lambda: checked(tiny(family), [asked(clip(1, 2))]), f"type {family}, which takes none", "qwen2_vl")


def test_a_budget_below_one_frame_is_refused(tiny):
    assert_refused(lambda: checked(tiny("gemma4"), [asked(clip(1, 2))], max_video_tokens=69), "70 tokens of one frame")


def test_numbers_are_worded_as_smolvlm_learned_them():
    from num2words import num2words

    assert [in_words(number) for number in range(1000)] == [num2words(number) for number in range(1000)]


def test_parts_of_a_clip_that_overlap_with_training_do_not_validate(tiny):
    def part(start, end):
        return {"video": "1.mp4", "video_start": start, "video_end": end, "question": "What?", "answer": "a cat"}

    clip(1)
    trainer = Trainer(tiny("qwen2_vl"), [part(0, 1.5)], val_data=[part(1, 2), part(2, 3)])
    assert trainer.check().validation_rows == 1
    assert any("Left out 1 of 2 validation rows, such as row 1" in text for text in trainer.check().warnings)


def test_the_advice_for_memory_names_the_videos_flag(tiny):
    rows = [asked(clip(1, 60, (280, 280)))]
    assert_refused(lambda: checked(tiny("qwen2_vl"), rows, max_memory_gb=0.004), "--max-video-tokens")
