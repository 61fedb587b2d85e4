import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

from metriclab import evaluate
from metriclab.errors import InputError
from metriclab.evaluation import Evaluator, neighbours

CONFIGS = Path(__file__).parents[2] / "configs"
FOUR = np.array([[1.0, 0], [0, 1], [1, 0.1], [0.9, 1]])


def test_a_ranking_worked_by_hand():
    # Right at ranks 2, 3 and 6.
    gallery = np.arange(1.0, 7)[:, None]
    scores = evaluate([[0]], ["x"], gallery, list("oxxoox"), (1, 2, 4), "euclidean", extras=["map", "mrr"])
    assert scores == pytest.approx(
        {"recall@1": 0, "recall@2": 1, "recall@4": 1, "precision@1": 0, "precision@2": 1 / 2}
        | {"precision@4": 2 / 4, "r_precision": 2 / 3, "map@r": (1 / 2 + 2 / 3) / 3}
        | {"map": (1 / 2 + 2 / 3 + 3 / 6) / 3, "mrr": 1 / 2, "queries": 1, "skipped": 0}
    )


def test_scores_match_pytorch_metric_learning(clusters):
    vectors, labels = clusters()
    names = {
        "precision_at_1": "recall@1",
        "r_precision": "r_precision",
        "mean_average_precision_at_r": "map@r",
    }
    names |= {"mean_average_precision": "map", "mean_reciprocal_rank": "mrr"}
    theirs = AccuracyCalculator(tuple(names), device=torch.device("cpu")).get_accuracy(vectors, labels)
    ours = evaluate(vectors, labels, metric="euclidean", extras=["map", "mrr"])
    assert {name: ours[names[name]] for name in names} == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        2**24 + np.array([0, 1, 0, 1]),
        torch.tensor([4006381333931, 4006381333932] * 2),
        [2**70, 2**70 + 1] * 2,
        ["007", "7"] * 2,
        [7, "7"] * 2,
        np.array(["NA", "nan"] * 2),
        [("cup", 1), ("cup", 2)] * 2,
        list(torch.tensor([0, 1, 0, 1])),
        np.array([[-1], [5], [-1], [5]]),
        pd.Series(["a", "b"] * 2, index=[3, 2, 1, 0], dtype="category"),
    ],
)
def test_labels_of_any_type_score_like_0_1_0_1(labels):
    assert evaluate(FOUR, labels) == evaluate(FOUR, [0, 1, 0, 1])


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_every_container_gives_the_same_scores_and_is_left_unchanged(clusters, metric):
    vectors, labels = clusters()
    tensor = torch.from_numpy(vectors).bfloat16()
    vectors = tensor.float().numpy()
    vectors.flags.writeable = False
    expected = evaluate(vectors, labels, metric=metric)
    forms = [tensor, tensor.double().requires_grad_(), vectors.tolist(), pd.DataFrame(vectors)]
    for form in [
        *forms,
        np.asfortranarray(vectors),
        vectors.astype(">f8"),
        vectors.repeat(2, axis=1)[:, ::2],
    ]:
        assert evaluate(form, labels, metric=metric) == expected


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.float16])
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_narrow_types_do_not_overflow(clusters, dtype, metric):
    vectors, labels = clusters(dimensions=32)
    narrow = (vectors > 0) if dtype is bool else (vectors * 60).astype(np.int64).astype(dtype)
    assert evaluate(narrow, labels, metric=metric) == evaluate(narrow.astype(float), labels, metric=metric)


def test_euclidean_scores_survive_a_huge_offset(clusters):
    vectors, labels = clusters()
    moved = vectors.astype(float) + 1e9
    moved[0] = vectors[0] = 0
    labels[0] = -1
    kept = evaluate(vectors[1:], labels[1:], metric="euclidean")
    assert evaluate(moved, labels, metric="euclidean")["map@r"] == pytest.approx(kept["map@r"])


@pytest.mark.parametrize("route", ["auto", "faiss", "tiled", "dense"])
def test_k_beyond_the_gallery_reads_no_padding(route):
    scores = evaluate(FOUR[:1], ["b"], FOUR[:2], ["a", "b"], ks=[1, 5], route=route)
    assert scores == {"recall@1": 0, "recall@5": 1, "precision@1": 0, "precision@5": 0.2} | {
        "r_precision": 0,
        "map@r": 0,
        "queries": 1,
        "skipped": 0,
    }


def test_lone_queries_are_skipped_and_stay_in_the_gallery():
    vectors = [[0.0], [3], [1], [20], [30]]
    scores = evaluate(vectors, [0, 0, 1, 2, 3], metric="euclidean", per_query=True, per_class=True)
    assert (scores["queries"], scores["skipped"], scores["recall@1"], scores["recall@2"]) == (2, 3, 0, 1)
    assert [query["recall@2"] for query in scores["per_query"]] == [1, 1, None, None, None]
    assert [(row["queries"], row["skipped"]) for row in scores["per_class"]] == [
        (2, 0),
        (0, 1),
        (0, 1),
        (0, 1),
    ]


def test_shots_of_one_group_do_not_match_and_a_blank_group_is_none():
    vectors, labels = [[0.0], [0.1], [1], [5]], list("aaba")
    assert evaluate(vectors, labels, metric="euclidean")["recall@1"] == 2 / 3
    assert evaluate(vectors, labels, metric="euclidean", groups=[1, 1, 2, 3])["recall@1"] == 0
    assert evaluate(vectors, labels, metric="euclidean", groups=["", "", None, None])["recall@1"] == 2 / 3


def test_classes_and_queries_add_up_to_the_summary_and_all_is_json(clusters):
    vectors, labels = clusters(classes=100)
    scores = evaluate(
        vectors, labels, per_class=True, per_query=True, bootstrap=50, fars=[0.1], extras=["map"]
    )
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    queries, classes = pd.DataFrame(scores["per_query"]), pd.DataFrame(scores["per_class"])
    assert queries["label"].tolist() == labels.tolist()
    assert queries["map@r"].mean() == pytest.approx(scores["map@r"])
    np.testing.assert_allclose(classes["map"], queries.groupby("label", sort=False)["map"].mean())


def test_the_bootstrap_redraws_classes_and_not_queries():
    # 20 classes of 50 queries, which are all right in half of them and all wrong in the others.
    labels = np.arange(20).repeat(50)
    data = (np.eye(20)[np.minimum(labels, 10) % 10], labels, np.eye(20), np.arange(20))
    scores = evaluate(*data, bootstrap=4000)
    assert scores["recall@1"] == 0.5
    assert scores["intervals"]["recall@1"] == pytest.approx([0.3, 0.7], abs=0.051)  # binomial, n = 20
    assert evaluate(*data, bootstrap=4000) == scores


def test_retrieval_leaves_out_everything_costly(clusters):
    evaluator = Evaluator([1], extras=["map", "nmi"], fars=[0.1], bootstrap=10)
    scores, everything = evaluator.retrieval(*clusters()), evaluator(*clusters())
    assert list(scores) == ["recall@1", "r_precision", "map@r", "queries", "skipped"]
    assert all(everything[name] == value for name, value in scores.items())


@pytest.mark.parametrize(("route", "classes"), [("tiled", 1000), ("dense", 3)])
def test_no_route_holds_the_distance_matrix(clusters, route, classes, small_blocks, monkeypatch):
    monkeypatch.setattr(neighbours, "_DENSE_KEYS", 2**16)
    monkeypatch.setattr(neighbours, "_LISTED_KEYS", 2**16)
    data = clusters(rows=3000, classes=classes)
    tracemalloc.start()
    evaluate(*data, route=route)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2  # under a byte a pair


def vectors_with(value):
    vectors = FOUR.copy()
    vectors[2] = value
    return vectors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embeddings": vectors_with([np.nan, 1])}, "Row 2 of the embeddings holds NaN"),
        (
            {"gallery": vectors_with([1, -np.inf]), "gallery_labels": [0] * 4},
            "Row 2 of the gallery holds NaN or inf",
        ),
        ({"embeddings": vectors_with(0)}, "Row 2 of the embeddings is all zeros"),
        ({"embeddings": np.ones((4, 3))}, "All embeddings are identical"),
        ({"embeddings": np.zeros((4, 3)), "metric": "euclidean"}, "All embeddings are identical"),
        ({"embeddings": FOUR[:, 0]}, r"shape \(items, dimensions\)"),
        ({"embeddings": FOUR[:0], "labels": []}, r"not \(0, 2\)"),
        ({"embeddings": FOUR.astype(str)}, "real numbers"),
        ({"embeddings": FOUR * 1j}, "real numbers"),
        ({"embeddings": [[1, 2], [3]]}, "equal length"),
        ({"labels": [0, 1, 2, 3]}, "no row shares its label"),
        ({"groups": [0, 1, 0, 1]}, "outside its own group"),
        ({"labels": [0, 1, 0]}, "3 labels for 4 rows"),
        ({"labels": np.eye(4)}, "flat sequence"),
        ({"labels": None}, "flat sequence"),
        ({"labels": [[0, 1]] * 4}, "single values"),
        *[
            ({"labels": [0, blank, 0, 1]}, "Row 1 of the labels is blank")
            for blank in (None, np.nan, pd.NA, " ")
        ],
        ({"gallery": FOUR}, "gallery has no labels"),
        ({"gallery_labels": [0, 1, 0, 1]}, "without a gallery"),
        ({"gallery": FOUR, "gallery_labels": list("0101")}, "0 and '0' are of one kind"),
        ({"gallery": FOUR, "gallery_labels": [0] * 4, "groups": [0] * 4}, "gallery has no groups"),
        ({"gallery": np.eye(4), "gallery_labels": [0] * 4}, "2 dimensions and the gallery has 4"),
        *[({"ks": [k]}, "Each K") for k in (0, -1, 1.5, True, 10**30)],
        ({"ks": 5}, "must be a list"),
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"route": "fais"}, "Did you mean 'faiss'"),
        ({"extras": ["mpa"]}, "Did you mean 'map'"),
        *[({"fars": [far]}, "false-accept rate") for far in (1, -0.1, np.nan, "0.1")],
        ({"fars": [0.1], "labels": [0] * 4}, "pairs with different labels"),
        ({"bootstrap": 10**9}, "at most 100,000"),
        *[({"probe_fraction": fraction}, "between 0 and 1") for fraction in (1, "half")],
        ({"seed": -1}, "at least 0"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"embeddings": FOUR, "labels": [0, 1, 0, 1]} | changes)


def test_the_configs_build_evaluators():
    with initialize_config_dir(str(CONFIGS), version_base=None):
        built = {
            path.stem: instantiate(compose(f"evaluator/{path.stem}").evaluator)
            for path in CONFIGS.glob("evaluator/*")
        }
    assert built["auto"] == Evaluator()
    assert built["faiss"] == Evaluator(route="faiss")
    assert built["numpy"] == Evaluator(route="tiled")
    assert built["probes"] == Evaluator(extras=["knn", "forest"])
