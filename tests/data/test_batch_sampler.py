"""Which rows go in which update."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlx_vlmtrain.data.batch_sampler import BatchSampler, Share, rank_share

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
    sampler = BatchSampler(rows_about(images), size, seed, grouped)
    count = sampler.updates_per_epoch
    for epoch in range(3):
        updates = [sampler.update(epoch * count + step) for step in range(1, count + 1)]
        assert sorted(row for update in updates for row in update) == list(range(len(images)))
        assert all(len(update) == size for update in updates[:-1])
    assert BatchSampler(rows_about(images), size, seed, grouped).update(3 * count) == updates[-1]


def test_the_order_changes_with_the_epoch_and_the_seed():
    rows = rows_about([[]] * 40)
    assert len({str(BatchSampler(rows, 4, seed, True).epoch(epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_rows_about_one_image_share_an_update():
    rows = rows_about([[row % 10] for row in range(40)])
    assert all(len({row % 10 for row in update}) == 1 for update in BatchSampler(rows, 4, 0, True).epoch(0))
    assert any(len({row % 10 for row in update}) > 1 for update in BatchSampler(rows, 4, 0, False).epoch(0))


@given(st.integers(1, 12), st.integers(1, 5))
def test_ranks_divide_an_update_among_them(count, ranks):
    rows = rows_about([[]] * count)
    shares = [rank_share(rows, range(count), rank, ranks) for rank in range(ranks)]
    assert sorted(row for share in shares for row in share) == list(range(count))
    loads = [sum(10 + row for row in share) for share in shares]
    assert max(loads) - min(loads) < 10 + count


def test_a_seed_gives_the_rows_that_stored_runs_rely_on():
    rows = rows_about([[row % 7] for row in range(10)])
    assert BatchSampler(rows, 2, 3, True).epoch(1) == [[9, 2], [7, 0], [4, 5], [6, 3], [1, 8]]


def test_the_longest_rows_are_shared_out_first():
    rows = rows_about([[]] * 3, texts=[0, 1, 11])  # 10, 11 and 21 tokens
    assert [rank_share(rows, range(3), rank, 2) for rank in range(2)] == [[2], [0, 1]]


def test_weights_set_how_often_rows_are_seen():
    sources = [Share(range(4), 2.5), Share(range(4, 10), 1 / 3), Share(range(10, 12), 1)]
    sampler = BatchSampler(rows_about([[index] for index in range(12)]), 3, 0, True, sources)
    epochs = [sampler.epoch(epoch) for epoch in range(6)]
    assert {(sum(map(len, updates)), len(updates)) for updates in epochs} == {(14, sampler.updates_per_epoch)}
    seen = Counter(index for updates in epochs for update in updates for index in update)
    assert [seen[index] for index in range(12)] == [15] * 4 + [2] * 6 + [6] * 2
