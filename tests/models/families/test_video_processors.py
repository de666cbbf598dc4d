"""Frames, times, tokens, positions, loss and gradients, against transformers' own video processors."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from support.media import every_frame, moving, write_clip, write_scan
from support.oracle import Oracle
from support.ours import assert_close, loss_and_gradients, tuned
from support.peft_oracle import mirror
from support.rows import picture, ragged_rows, row
from support.video_oracle import process_videos

from mlx_vlmtrain import Collator, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.data.example import picture_of
from mlx_vlmtrain.data.example_builder import VideoBudget
from mlx_vlmtrain.media.images import ImageInfo, video_source
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained

QUESTION, ANSWER, FPS = "What is this?", "a red cat", 30000 / 1001 / 4
MESSAGES = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
# Each with the options under which its processor takes frames as we do by default.
FAMILIES = {"qwen2_vl": {"fps": 2}, "qwen2_5_vl": {"fps": 2}, "qwen3_vl": {}, "qwen3_5": {}, "smolvlm": {}}
FAMILIES |= {"gemma4": {}, "gemma4-moe": {}}
REPEATS = ("qwen2_vl", "qwen3_5", "gemma4")  # whose networks take a video as another family's here does
# Width, height, frames, their rate, and --video-fps.
CLIPS = [(90, 50, 7, 30, 2), (30, 70, 125, 25, 3.5), (40, 40, 301, 4.4, 0.3), (64, 36, 333, 2.5, 1)]


def budgeted(family):
    """A budget, and the options under which the processor keeps to the same, for 40 frames at 2 a second."""
    if family.startswith("qwen"):
        pixels = 64 * 28**2 if family.startswith("qwen2") else 6 * 64 * 32**2
        return 3 * 64, {"fps": None, "num_frames": 6, "size": {"shortest_edge": 4096, "longest_edge": pixels}}
    return (20, {"num_frames": 5}) if family == "smolvlm" else (140, {"num_frames": 2})


@pytest.fixture(scope="module")
def theirs(tiny):
    """The clip's file, and each family's results. One worker makes them for all."""
    folder = tiny("qwen2_vl").parent
    clip, saved = folder / "clip.mp4", folder / "videos.pickle"
    with FileLock(folder / "videos.lock"):
        if not saved.exists():
            frames, jobs = every_frame(write_clip(clip, moving(100, 60, 27), FPS)), {}
            for family, usual in FAMILIES.items():
                jobs[family, "file"] = (tiny(family), MESSAGES, frames, FPS, usual)
                long = np.zeros((40, 300, 400, 3), np.uint8)
                jobs[family, "budget"] = (tiny(family), MESSAGES, long, 2, budgeted(family)[1])
                for case in CLIPS if family != "gemma4-moe" else ():
                    width, height, count, rate, asked = case
                    blank = np.zeros((count, height, width, 3), np.uint8)
                    options = (
                        {"num_frames": max(int(count / rate * asked), 1)} if family == "gemma4" else {"fps": asked}
                    )
                    jobs[family, case] = (tiny(family), MESSAGES, blank, rate, options)
            saved.write_bytes(pickle.dumps(dict(zip(jobs, process_videos(list(jobs.values()))))))
    return str(clip), pickle.loads(saved.read_bytes())


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma4-moe"])
def test_frames_times_and_tokens(tiny, theirs, family):
    pretrained, video = Pretrained(tiny(family)), video_source("never-read.mp4")
    cases = {case: (case[:4], VideoBudget(case[4], 10**6)) for case in CLIPS}
    cases["budget"] = (400, 300, 40, 2), VideoBudget(None, budgeted(family)[0])
    for case, ((width, height, count, rate), budget) in cases.items():
        example_builder = pretrained.example_builder(10**6, 1280, budget)
        placed = example_builder.place(video, ImageInfo("", width, height, frames=count, fps=rate))
        prompt = example_builder.renderer.prompt([Turn("user", (video, QUESTION))])
        inputs, frames = theirs[1][family, case]
        assert list(placed.geometry.frames) == frames, case
        assert (
            example_builder.renderer.tokenize(prompt, [placed]).expand().tokens.tolist()
            == inputs["input_ids"][0].tolist()
        )


def answered(inputs, tokens):
    added = {"input_ids": tokens, "attention_mask": [1] * len(tokens), "mm_token_type_ids": [0] * len(tokens)}
    return {key: torch.cat([x, torch.tensor([added[key]])], 1) if key in added else x for key, x in inputs.items()}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.slow) if name in REPEATS else name for name in FAMILIES]
)
def test_a_batch_with_a_video_a_pdf_a_picture_and_text(tiny, theirs, family):
    model, oracle = tuned(tiny(family), train_vision=True, train_projector=True), Oracle(tiny(family))
    their_gradients, (clip, results) = mirror(model, oracle), theirs
    document = write_scan(Path("form.pdf"), [picture(84, 112, 1), picture(112, 84, 2)])
    rows = [{"image": item, "question": QUESTION, "answer": ANSWER} for item in (clip, document)]
    batch = Collator(model)([*rows, *ragged_rows()[:2]])

    pages = [picture_of(page, loaded_of(model).engine.image_processor) for page in batch.packing.images[1:3]]
    sums = [oracle.row_loss(item) for item in (row([*pages, QUESTION], ANSWER), *ragged_rows()[:2])]
    ((text, first),) = oracle.turns(row(QUESTION, ANSWER))
    targets, (prompt, _) = text["input_ids"][0, first:], results[family, "file"]
    inputs = answered(prompt, targets.tolist())
    assert batch.tokens[: batch.sequence_offsets[1]].tolist() == inputs["input_ids"][0, :-1].tolist()
    logits = oracle.forward(inputs)[-len(targets) - 1 : -1]
    sums.append((torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)))
    expected = sum(total for total, _ in sums) / sum(count for _, count in sums)
    expected.backward()

    loss, gradients = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients())


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4-moe"])
def test_greedy_generation(tiny, theirs, family):
    oracle, (clip, results) = Oracle(tiny(family)), theirs
    prompt, _ = results[family, "file"]
    expected = oracle.model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    answer = load(tiny(family)).generate(QUESTION, videos=[clip], max_tokens=6)
    assert answer == oracle.tokenizer.decode(expected).strip()
