"""A row's side follows from the row, and rows that share a picture, a document or a clip stay together."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checking import examples, training_rows
from support.media import moving, write_clip, write_scan
from support.rows import picture

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.migrations import _positions_held
from mlx_vlmtrain.preprocessing.digests import pictures_of
from mlx_vlmtrain.preprocessing.splits import hold_out
from mlx_vlmtrain.preprocessing.trained_on import TrainedOn

PICTURES = 120
SEEDS, NUMBERS = st.integers(0, 99), st.integers(0, PICTURES - 1)


@pytest.fixture(scope="module")
def rows(tiny):
    """Maps an answer to a row with that answer for each picture."""
    images = [picture(28, 28, seed) for seed in range(PICTURES)]
    return {
        answer: examples(tiny("qwen2_vl"), [{"image": image, "question": "Q", "answer": answer} for image in images])
        for answer in "abc"
    }


def held_pictures(rows, seed, share=0.3, earlier=None, are_classes=False):
    return {pictures_of(row)[0] for row in hold_out([rows], share, seed, earlier or TrainedOn(), are_classes)}


def assert_kept_together(tiny, rows, **settings):
    """Asserts that some rows are held out, and that rows with one question are all on the same side."""
    trainer = Trainer(tiny("qwen2_vl"), rows, settings)
    trained, counts = "".join(training_rows(trainer)), Counter(row["question"] for row in rows)
    assert all(trained.count(question) in (0, count) for question, count in counts.items())
    assert trainer.check().validation_rows == len(rows) - trainer.check().rows > 0


@given(st.sets(NUMBERS, max_size=40), st.sets(NUMBERS, max_size=40), st.sets(NUMBERS), st.randoms(), SEEDS)
def test_other_rows_move_no_row_to_another_side(rows, absent, removed, corrected, chance, seed):
    before = [rows["ab"[n % 2]][n] for n in range(PICTURES) if n not in absent]
    after = [rows["ab"[(n + (n in corrected)) % 2]][n] for n in range(PICTURES) if n not in removed]
    after += [rows["a"][n] for n in corrected - removed]  # a second row about the same picture
    chance.shuffle(after)
    shared = {pictures_of(row)[0] for row in before} & {pictures_of(row)[0] for row in after}
    assert held_pictures(before, seed) & shared == held_pictures(after, seed) & shared != set()


@given(st.lists(st.sampled_from("aaabc"), min_size=10, max_size=30), st.sampled_from([None, 0.5, 0.9]), SEEDS)
def test_every_class_is_trained_on_and_a_small_set_still_validates(rows, answers, share, seed):
    own = [rows[answer][number] for number, answer in enumerate(answers)]
    held = hold_out([own], share, seed, TrainedOn(), are_classes=True)
    assert held and {row.conversation.labels[0] for row in own if row not in held} == set(answers)


@given(st.lists(st.tuples(st.sets(st.integers(0, 24), min_size=10), SEEDS), min_size=2, max_size=4))
def test_no_run_holds_out_what_one_before_it_trained_on(rows, runs):
    earlier, trained = TrainedOn(), set()
    for numbers, seed in runs:
        own = [rows["ab"[number % 2]][number] for number in numbers]
        held = hold_out([own], None, seed, earlier)
        assert trained.isdisjoint(held)
        trained |= set(own) - held
        earlier = TrainedOn.of([row for row in own if row not in held], list(held)).after(earlier)


def test_answers_that_occur_once_are_held_out_beside_a_common_one(tiny):
    rows = [{"question": f"Code {n}?", "answer": f"Z{n}" if n % 2 else "none"} for n in range(200)]
    trainer = Trainer(tiny("qwen2_vl"), rows)
    common_held = 100 - "".join(training_rows(trainer)).count("[[none")
    assert 5 <= common_held <= trainer.check().validation_rows - 5


def test_windows_over_frames_leave_nothing_to_hold_out_and_the_run_says_so(tiny):
    for number in range(16):
        picture(28, 28, number).save(f"{number}.png")
    rows = [{"video": [f"{n}.png", f"{n + 1}.png"], "question": "Q", "answer": "a"} for n in range(15)]
    summary = Trainer(tiny("qwen2_vl"), rows).check()
    assert summary.validation_rows == 0 and "held out" in summary.warnings[0]


def test_pages_of_a_document_and_parts_of_a_clip_stay_together(tiny):
    rows = []
    for number in range(4):
        scan = write_scan(f"{number}.tiff", [picture(28, 28, 3 * number + page) for page in range(3)])
        clip = write_clip(f"{number}.mp4", moving(32, 32, 20, 50 + number))
        rows += [{"image": f"{scan}#page={page}", "question": f"Scan {number}?"} for page in (1, 2, 3)]
        rows += [
            {"video": clip, "video_start": start, "video_end": start + 1, "question": f"Clip {number}?"}
            for start in (0, 1)
        ]
    for seed in range(3):
        assert_kept_together(tiny, [row | {"answer": "a"} for row in rows], val_fraction=0.4, seed=seed)


def test_a_copy_that_was_saved_again_is_not_held_out_against_its_original(tiny):
    originals = [picture(120, 90, seed) for seed in range(12)]
    images = [*originals, *(image.resize((80, 60)) for image in originals[:6])]
    rows = [{"image": image, "question": f"Q{number % 12}?", "answer": "a"} for number, image in enumerate(images)]
    assert_kept_together(tiny, rows, val_fraction=0.5)


@pytest.mark.parametrize(("seed", "held"), [(0, {9, 2, 4}), (1, {0, 5, 7})])
def test_the_split_by_position_is_as_stored_runs_have_it(rows, seed, held):
    assert _positions_held([rows["a"][row % 7] for row in range(10)], [0] * 10, 0.3, seed) == held
