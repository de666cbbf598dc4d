"""The rows of a run that samples its answers: how they are read, fitted, held out and told apart."""

from pathlib import Path

import pytest
from support.rewards import asked, job, spread
from support.rows import picture, row

from mlx_vlmtrain import InputError, Trainer
from mlx_vlmtrain.data.example import examples_digest


def references(examples):
    return [example.conversation.turns[-1].text for example in examples]


def test_a_run_is_known_by_what_its_rewards_read(tiny):
    def digest(rows, **settings):
        return job(tiny, rows, **settings).record.identity["training data"]

    one, same, other = (digest(asked(1, total=total), reward_functions=spread) for total in (1, 1, 2))
    assert one == same != other
    assert digest(asked(1, answer=["red", "pink"])) != digest(asked(1, answer=["red", "rose"]))
    assert digest(asked(1, answer="red", total=1)) == digest(asked(1, answer="red", total=2))
    supervised = job(tiny, asked(1, answer=["red", "pink"], total=1), algorithm="sft")
    assert supervised.record.identity["training data"] == examples_digest(supervised.splits.train)


def test_a_conversations_questions_are_held_out_together(tiny):
    rows = [row(f"One {n}?", "1", f"Two {n}?", "2", f"Three {n}?", "3") for n in range(8)]
    splits = job(tiny, rows, val_fraction=0.25).splits
    trained, held = ({example.conversation.where for example in part} for part in (splits.train, splits.validation))
    assert (len(splits.train), len(splits.validation)) == (21, 3) and trained.isdisjoint(held)


def test_a_bad_row_is_skipped_whole(tiny):
    rows = [row("One?", "1", "Two? " * 200, "2"), row("Three?", "3")]
    own = job(tiny, rows, skip_bad_rows=True, max_seq_length=100, max_completion_length=4)
    assert references(own.splits.train) == ["3"]


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_no_text_is_taken_for_a_missing_answer(tiny, algorithm):
    (example,) = job(tiny, asked(1, answer="(no answer)"), algorithm=algorithm).splits.train
    assert example.conversation.is_answered and references([example]) == ["(no answer)"]


def test_a_reference_takes_no_room(tiny):
    def summary(reference):
        rows = [{"image": picture(280, 280), "question": "Colour?", "answer": reference}]
        config = {"algorithm": "grpo", "val_fraction": 0, "max_seq_length": 200, "max_completion_length": 4}
        return Trainer(tiny("qwen2_vl"), rows, config).check()

    short, *longer = (summary("red " * count) for count in (1, 90, 5000))
    assert all((own.image_tokens["max"], own.length) == (100, short.length) for own in longer)


def test_validation_of_one_class_is_refused(tiny):
    for seed, name in enumerate(["train/cat", "train/dog", "val/cat"]):
        Path("pets", name).mkdir(parents=True)
        picture(56, 56, seed).save(f"pets/{name}/0.png")
    with pytest.raises(InputError, match="one folder alone is not read as a class"):
        job(tiny, "pets/train", val_data="pets/val", val_fraction=None, prompt="Which?", reward_functions=spread)
