import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from metriclab import evaluate
from metriclab.errors import InputError
from metriclab.evaluation.probes import split_classes

FITTED = ["nmi", "knn_accuracy", "forest_accuracy"]
EXTRAS = ["nmi", "knn", "forest"]


def test_fitted_scores_are_perfect_on_clear_classes_and_chance_on_noise(clusters):
    vectors, labels = clusters(classes=8, noise=0.05)
    clear = evaluate(vectors, labels, extras=EXTRAS)
    assert [clear[name] for name in FITTED] == pytest.approx([1, 1, 1])
    shuffled = evaluate(vectors, np.roll(labels, 1), extras=EXTRAS)
    assert all(shuffled[name] < 0.25 for name in FITTED)


def test_a_gallery_is_combined_with_its_queries_and_the_seed_decides(clusters):
    vectors, labels = clusters(classes=8, noise=1.5)
    whole = evaluate(vectors, labels, extras=EXTRAS)
    parted = evaluate(vectors[:100], labels[:100], vectors[100:], labels[100:], extras=EXTRAS)
    assert [whole[name] for name in FITTED] == [parted[name] for name in FITTED]
    assert evaluate(vectors, labels, extras=EXTRAS, seed=1) != whole


def test_knn_matches_scikit_learn(clusters):
    vectors, labels = clusters(classes=2, noise=3)
    fitted, scored = split_classes(labels, np.arange(300), 0.5, seed=0)
    theirs = KNeighborsClassifier(3, metric="cosine").fit(vectors[fitted], labels[fitted])
    ours = evaluate(vectors, labels, extras=["knn"])["knn_accuracy"]
    assert ours == theirs.score(vectors[scored], labels[scored]) < 1


@pytest.mark.parametrize(("fraction", "sizes"), [(0.5, [1, 1, 5]), (0.01, [1, 1, 1]), (0.99, [1, 1, 9])])
def test_each_class_is_on_both_sides_if_it_can_be(fraction, sizes):
    labels = np.repeat([0, 1, 2], [1, 2, 10])
    fitted, scored = split_classes(labels, np.arange(13), fraction, seed=0)
    assert np.bincount(labels[fitted]).tolist() == sizes
    assert sorted([*fitted, *scored]) == list(range(13))


def test_no_group_is_on_both_sides():
    labels, groups = np.arange(200) // 21, np.arange(200) // 4
    fitted, scored = split_classes(labels, groups, 0.5, seed=0)
    assert len(scored) > 50
    assert not set(groups[fitted]) & set(groups[scored])
    with pytest.raises(InputError, match="no row to score"):
        split_classes(labels, labels, 0.5, seed=0)
