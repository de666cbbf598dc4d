import numpy as np

from mlx_vlmtrain.reviewing.embeddings import FITTED_ON, Embeddings, summary_of
from mlx_vlmtrain.reviewing.items import Item
from mlx_vlmtrain.reviewing.ordering import Probe, kept_for_scoring, most_useful, random_order
from mlx_vlmtrain.reviewing.queue import Queue

SIZES = (100, 60, 30, 10)
CLUSTERS = np.repeat(range(4), SIZES)


def embedded(embeddings, order):
    """Four clusters, whose tokens vary widely along a direction that says nothing of them."""
    rng = np.random.default_rng(0)
    for index in order:
        tokens = np.eye(12)[CLUSTERS[index]] + rng.normal(0, 0.1, (16, 12))
        tokens[:, -1] = rng.normal(0, 8, 16)
        embeddings.add({index: summary_of(tokens.astype(np.float32), embeddings.wants_tokens)})
    return embeddings.vectors


def queue_of_clusters():
    queue = Queue([Item(str(index), str(index)) for index in range(len(CLUSTERS))], trained=())
    embedded(queue.embeddings, queue.order)
    return queue


def test_early_and_late_pictures_are_in_one_space_that_ignores_the_noisy_direction():
    order = np.random.default_rng(1).permutation(len(CLUSTERS))
    vectors = embedded(Embeddings(len(CLUSTERS)), order)
    early, late = order[:FITTED_ON], order[FITTED_ON:]
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (CLUSTERS[early[(vectors[late] @ vectors[early].T).argmax(axis=1)]] == CLUSTERS[late]).all()


def test_the_first_picks_cover_the_clusters_and_are_enough_for_the_probe():
    vectors = queue_of_clusters().embeddings.vectors
    picks = most_useful(vectors, vectors[:0], None, 4)
    assert CLUSTERS[picks].tolist() == [0, 1, 2, 3]
    assert Probe.fit(vectors[picks], list("abcd")).answers(vectors) == ["abcd"[own] for own in CLUSTERS]


def test_doubt_draws_the_picks_and_labels_push_them_away():
    vectors = queue_of_clusters().embeddings.vectors
    assert CLUSTERS[most_useful(vectors, vectors[:1], None, 1)] == [1]
    assert CLUSTERS[most_useful(vectors, vectors[:1], 1.0 * (CLUSTERS != 2), 1)] == [2]


def test_the_scoring_share_is_the_same_whatever_is_labelled_and_is_in_no_plan_or_grid():
    queue, done, scored = queue_of_clusters(), [], []
    for _ in range(50):
        queue.rank({index: str(CLUSTERS[index]) for index in done if index not in scored}, done, {})
        queue.fill(done, len(scored), len(done) - len(scored))
        assert queue.for_scoring.isdisjoint([*queue.plan, *queue.look_alikes(queue.ahead[0], done)])
        done.append(queue.ahead[0])
        scored += [done[-1]] * (done[-1] in queue.for_scoring)
    assert len(set(done)) == 50 and scored == kept_for_scoring(random_order(list(map(str, range(200)))))[:10]


def test_look_alikes_are_of_one_cluster():
    found = queue_of_clusters().look_alikes(110, done=[111])
    assert len(found) == 23 and set(CLUSTERS[found]) == {1} and not {110, 111} & set(found)


def test_a_tuned_models_least_confident_answers_come_first():
    queue = queue_of_clusters()
    queue.rank({}, [], {index: 0.1 if own == 2 else 0.9 + index / 1e4 for index, own in enumerate(CLUSTERS) if own})
    assert CLUSTERS[queue.plan[0]] == 2


def test_a_student_is_scored_on_all_that_it_held_out_and_another_adapter_leaves_new_pictures_to_train_on():
    items, trained = [Item(str(index), str(index)) for index in range(100)], set(range(90))
    assert Queue(items, trained, is_distilled=True).for_scoring == set(range(90, 100))
    assert Queue(items, trained).for_scoring == Queue(items, ()).for_scoring - trained
