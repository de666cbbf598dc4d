"""Which rows go in which update, and which are held out."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlx_vlmtrain.data.plan import MOST_HELD_OUT, Plan, hold_out, rank_share

image_lists = st.lists(st.lists(st.integers(0, 25), max_size=2), min_size=1, max_size=40)


def rows_about(images, texts=None):
    """Stand-ins for examples: each has a list of numbered images, and a text of its own unless `texts` says so."""
    return [
        SimpleNamespace(
            images=[SimpleNamespace(key=str(image), info=SimpleNamespace(digest=str(image))) for image in own],
            sequences=[SimpleNamespace(ids=np.array([text]), length=10 + text)],
        )
        for own, text in zip(images, texts or range(len(images)), strict=True)
    ]


@given(image_lists, st.integers(1, 9), st.integers(0, 99), st.booleans())
def test_every_row_is_trained_once_an_epoch(images, size, seed, grouped):
    plan = Plan(rows_about(images), size, seed, grouped)
    count = plan.updates_per_epoch
    for epoch in range(3):
        updates = [plan.update(epoch * count + step) for step in range(1, count + 1)]
        assert sorted(row for update in updates for row in update) == list(range(len(images)))
        assert all(len(update) == size for update in updates[:-1])
    assert Plan(rows_about(images), size, seed, grouped).update(3 * count) == updates[-1]


def test_the_order_changes_with_the_epoch_and_the_seed():
    rows = rows_about([[]] * 40)
    assert len({str(Plan(rows, 4, seed, True).epoch(epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_rows_about_one_image_share_an_update():
    rows = rows_about([[row % 10] for row in range(40)])
    assert all(len({row % 10 for row in update}) == 1 for update in Plan(rows, 4, 0, True).epoch(0))
    assert any(len({row % 10 for row in update}) > 1 for update in Plan(rows, 4, 0, False).epoch(0))


@given(image_lists, st.sampled_from([None, 0.01, 0.2, 0.5, 0.99]), st.integers(0, 99))
def test_no_image_is_on_both_sides_and_training_is_never_empty(images, fraction, seed):
    held = hold_out(rows_about(images), fraction, seed)
    kept = set(range(len(images))) - held
    assert kept
    assert not {image for row in held for image in images[row]} & {image for row in kept for image in images[row]}


def test_the_size_of_the_held_out_share():
    def held(rows, fraction):
        return len(hold_out(rows_about([[row] for row in range(rows)]), fraction, 0))

    assert [held(rows, None) for rows in (9, 10, 100, 3000)] == [0, 1, 10, MOST_HELD_OUT]
    assert [held(100, fraction) for fraction in (0, 0.001, 0.25)] == [0, 1, 25]


def test_an_image_that_most_rows_share_stays_in_training():
    rows = rows_about([[0]] * 90 + [[row] for row in range(1, 11)])
    assert all(hold_out(rows, 0.1, seed) == set(range(90, 100)) for seed in range(5))


def test_duplicate_rows_without_images_stay_on_one_side():
    held = hold_out(rows_about([[]] * 40, texts=[row // 2 for row in range(40)]), 0.3, 0)
    assert len(held) == 12
    assert {row ^ 1 for row in held} == held


@given(st.integers(1, 12), st.integers(1, 5))
def test_ranks_divide_an_update_among_them(count, ranks):
    rows = rows_about([[]] * count)
    shares = [rank_share(rows, range(count), rank, ranks) for rank in range(ranks)]
    assert sorted(row for share in shares for row in share) == list(range(count))
    loads = [sum(10 + row for row in share) for share in shares]
    assert max(loads) - min(loads) < 10 + count


def test_a_seed_gives_the_rows_that_stored_runs_rely_on():
    rows = rows_about([[row % 7] for row in range(10)])
    assert Plan(rows, 2, 3, True).epoch(1) == [[9, 2], [7, 0], [4, 5], [6, 3], [1, 8]]
    assert [hold_out(rows, 0.3, seed) for seed in (0, 1)] == [{9, 2, 4}, {0, 5, 7}]


def test_the_longest_rows_are_shared_out_first():
    rows = rows_about([[]] * 3, texts=[0, 1, 11])  # 10, 11 and 21 tokens
    assert [rank_share(rows, range(3), rank, 2) for rank in range(2)] == [[2], [0, 1]]
