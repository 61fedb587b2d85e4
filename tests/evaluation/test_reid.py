"""Cameras, junk and re-ranking, against plain loops that follow the definitions."""

import threading

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from metriclab import evaluate
from metriclab.errors import InputError
from metriclab.evaluation import Evaluator, knn_graph, reranking

pytestmark = pytest.mark.usefixtures("small_blocks")
METHODS = ["k_reciprocal", "query_expansion"]
QUERIES = 40


@pytest.fixture(autouse=True)
def small_reranking_blocks(monkeypatch):
    monkeypatch.setattr(knn_graph, "_PAIRS", 2**13)
    monkeypatch.setattr(reranking, "_CACHE_BLOCK", 2**10)


@pytest.fixture
def people(clusters):
    vectors, labels = clusters(160, 16, noise=1)
    return vectors.astype(np.float64), labels, np.random.default_rng(1).integers(3, size=160)


def sides(gallery, embeddings=None, **columns):
    """The arguments of `evaluate`. With a gallery, the first rows are the queries."""
    if not gallery:
        return {"embeddings": embeddings, **columns}
    ours = {name: values[:QUERIES] for name, values in columns.items()}
    theirs = {f"gallery_{name}": values[QUERIES:] for name, values in columns.items()}
    return {"embeddings": embeddings[:QUERIES], "gallery": embeddings[QUERIES:], **ours, **theirs}


def roles(gallery, count):
    return (range(QUERIES), range(QUERIES, count)) if gallery else (range(count), range(count))


def average_precisions(distances, gallery, labels, cameras, groups=None):
    queries, rows = roles(gallery, len(labels))
    groups, scores = range(len(labels)) if groups is None else groups, []
    for q in queries:
        met = [
            g for g in rows if groups[g] != groups[q] and (labels[g], cameras[g]) != (labels[q], cameras[q])
        ]
        ranks = 1 + np.flatnonzero(labels[sorted(met, key=distances[q].__getitem__)] == labels[q])
        scores.append(np.mean(np.arange(1, len(ranks) + 1) / ranks) if len(ranks) else np.nan)
    return scores


def k_reciprocal(distances, gallery, k1=20, k2=6, lambda_value=0.3):
    d = distances**2 / (distances**2).max(axis=1, keepdims=True)
    order = d.argsort(kind="stable").tolist()

    def reciprocal(p, k):
        return {g for g in order[p][: k + 1] if p in order[g][: k + 1]}

    codes = np.zeros_like(d)
    for p in range(len(d)):
        own = reciprocal(p, k1)
        others = (reciprocal(g, round(k1 / 2)) for g in own)
        members = list(own.union(*(each for each in others if 3 * len(each & own) > 2 * len(each))))
        codes[p, members] = np.exp(-d[p, members]) / np.exp(-d[p, members]).sum()
    codes = np.array([codes[row[:k2]].mean(axis=0) for row in order])
    jaccard = [1 - np.minimum(code, codes).sum(1) / np.maximum(code, codes).sum(1) for code in codes]
    return (1 - lambda_value) * np.array(jaccard) + lambda_value * d


def expanded(vectors, metric, gallery, qe_k=10, qe_alpha=3):
    rows = roles(gallery, len(vectors))[1]
    distances, means = cdist(vectors, vectors), vectors.copy()
    for q in range(len(vectors)):
        near = [q, *sorted(set(rows) - {q}, key=distances[q].__getitem__)[:qe_k]]
        similarity = 1 - (distances[q, near] / distances[q, rows].max()) ** 2
        if metric == "cosine":
            similarity = np.maximum(vectors[near] @ vectors[q], 0)
        means[q] = np.average(vectors[near], 0, similarity**qe_alpha)
    return cdist(means, means, metric)


def column(scores, name):
    return np.array([record[name] for record in scores["per_query"]], float)


@pytest.mark.parametrize("route", ["faiss", "tiled", "dense"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("gallery", [False, True])
def test_only_rows_of_the_same_label_and_camera_are_left_out(people, gallery, grouped, route):
    vectors, labels, cameras = people
    groups = {"groups": np.arange(160) % 80} if grouped else {}
    data = sides(gallery, vectors, labels=labels, cameras=cameras, **groups)
    scores = evaluate(**data, route=route, per_query=True)
    expected = average_precisions(cdist(vectors, vectors, "cosine"), gallery, labels, cameras, **groups)
    np.testing.assert_allclose(column(scores, "map"), expected)
    assert Evaluator(route=route).retrieval(**data).items() <= scores.items()


def test_the_search_on_a_device_leaves_out_the_same_rows(people, monkeypatch):
    monkeypatch.setattr("metriclab.evaluation.neighbours._default_gpu", lambda: "cpu")
    data = sides(False, people[0], labels=people[1], cameras=people[2], groups=np.arange(160) // 2)
    assert evaluate(**data, route="gpu") == evaluate(**data)


def test_a_blank_camera_hides_nothing_and_a_number_is_one_camera_in_any_type(people):
    vectors, labels, cameras = people
    assert evaluate(vectors, labels, cameras=["", None] * 80) == evaluate(vectors, labels, extras=["map"])
    data = sides(True, vectors, labels=labels, cameras=cameras)
    typed = {"cameras": data["cameras"].astype(str), "gallery_cameras": data["gallery_cameras"] * 1.0}
    assert evaluate(**data | typed) == evaluate(**data)


@pytest.mark.parametrize("rerank", METHODS)
@pytest.mark.parametrize("gallery", [False, True])
def test_junk_is_as_if_it_were_not_there(people, gallery, rerank):
    vectors, labels, cameras = people
    labels = np.where(labels < 3, -1, labels)
    options = {"rerank": rerank, "fars": [0.1], "extras": ["nmi", "knn"], "per_query": True}
    data = sides(gallery, vectors, labels=labels, cameras=cameras)
    scores = evaluate(**data, **options)
    ours, theirs = data["labels"] >= 0, labels[QUERIES:] >= 0
    clean = {name: values[theirs if "gallery" in name else ours] for name, values in data.items()}
    expected = evaluate(**clean, **options)
    np.testing.assert_array_equal(column(scores, "reranked_map")[ours], column(expected, "reranked_map"))
    assert scores["skipped"] == expected["skipped"] + (~ours).sum()
    assert all(scores[name] == value for name, value in expected.items() if isinstance(value, float))
    assert evaluate(**data, junk=[])["queries"] > scores["queries"]


def test_distractors_are_wrong_answers_and_never_queries():
    vectors, labels = [[0.0], [1], [1.1], [3], [3.1]], ["a", "0000", "0000", "a", -1]
    scores = evaluate(vectors, labels, metric="euclidean", extras=["map"], distractors=["0000"], junk=["-1"])
    assert (scores["queries"], scores["map"]) == (2, pytest.approx(1 / 3))
    assert evaluate(vectors, labels, metric="euclidean", distractors=["0000"], fars=[0])["tar@far=0"] == 0


def test_cameras_given_as_groups_are_named(people, recwarn):
    vectors, labels, cameras = people
    evaluate(vectors, labels, groups=np.arange(160) // 2)
    assert not recwarn
    with pytest.warns(UserWarning, match="span many labels.*give them as cameras"):
        evaluate(vectors, labels, groups=cameras)


@pytest.mark.parametrize("gallery", [False, True])
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "precomputed", "function"])
@pytest.mark.parametrize(
    ("rerank", "settings"),
    [
        ("k_reciprocal", {}),
        ("k_reciprocal", {"k1": 7, "k2": 1, "lambda_value": 0.6}),
        ("query_expansion", {}),
        ("query_expansion", {"qe_k": 500, "qe_alpha": 9.5}),
    ],
)
def test_reranking_follows_its_definition(people, rerank, settings, metric, gallery):
    vectors, labels, cameras = people
    data = sides(gallery, vectors, labels=labels, cameras=cameras)
    if metric == "cosine":
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    data |= {"distance": cdist} if metric == "function" else {"metric": metric}
    if metric == "precomputed":
        data |= {"embeddings": cdist(vectors, vectors), "gallery": None}
    scores = evaluate(**data, rerank=rerank, **settings, per_query=True)
    if rerank == "k_reciprocal":
        distances = k_reciprocal(cdist(vectors, vectors), gallery, **settings)
    else:
        distances = expanded(vectors, metric if metric == "cosine" else "euclidean", gallery, **settings)
    expected = average_precisions(distances, gallery, labels, cameras)
    np.testing.assert_allclose(column(scores, "reranked_map"), expected)
    assert evaluate(**data).items() <= scores.items()


@pytest.mark.parametrize("rerank", METHODS)
def test_reranked_scores_have_intervals_and_never_reach_validation(people, rerank):
    evaluator = Evaluator(rerank=rerank, bootstrap=20)
    scores = evaluator(*people[:2])
    low, high = scores["intervals"]["reranked_map@r"]
    assert low < scores["reranked_map@r"] < high
    assert evaluator.retrieval(*people[:2]) == Evaluator().retrieval(*people[:2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rerank", METHODS)
def test_reranking_takes_few_rows_copies_and_awkward_distances(people, rerank):
    vectors, labels, _ = people
    assert evaluate(np.eye(2)[[0, 0, 1]], [0, 0, 1], rerank=rerank)["reranked_recall@1"] == 1
    classes = np.arange(90) // 30
    assert evaluate(np.eye(3)[classes], classes, rerank=rerank)["reranked_map@r"] == 1

    def score(distances):
        return evaluate(distances, labels, metric="precomputed", rerank=rerank)["reranked_map@r"]

    distances = cdist(vectors, vectors)
    assert score(distances - 100) == score(np.where(np.eye(160), np.nan, distances)) == score(distances)
    assert score(np.where(labels[:, None] == labels, distances, np.inf)) == 1


@pytest.mark.parametrize("rerank", METHODS)
def test_a_function_is_called_in_the_callers_thread(people, rerank):
    threads = set()
    evaluate(
        *people[:2], rerank=rerank, distance=lambda *two: threads.add(threading.get_ident()) or cdist(*two)
    )
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cameras": [0, 1, 0]}, "3 cameras for 4 rows"),
        ({"cameras": [1, 1, 2, 2]}, "from another camera"),
        ({"gallery_cameras": [0] * 4}, "without a gallery"),
        ({"gallery": np.eye(4), "gallery_labels": [0] * 4, "cameras": [0] * 4}, "gallery has no cameras"),
        ({"junk": -1}, "must be a list"),
        ({"junk": [0, 1]}, "No query can be scored"),
        ({"distractors": ["0000"]}, "Unknown label in distractors '0000'"),
        ({"rerank": "k-reciprocal"}, "Did you mean 'k_reciprocal'"),
        ({"k1": 5}, "a setting of rerank=k_reciprocal"),
        ({"rerank": "k_reciprocal", "k2": 0}, "k2 must be a whole number"),
        ({"rerank": "k_reciprocal", "lambda_value": 2}, "from 0 to 1"),
        ({"rerank": "k_reciprocal", "metric": "precomputed", "gallery_labels": [0] * 4}, "one square matrix"),
        (
            {"rerank": "k_reciprocal", "metric": "precomputed", "embeddings": np.diag([np.nan] * 3, 1)},
            "from row 0 to row 1 is nan",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"embeddings": np.eye(4), "labels": [0, 0, 1, 1]} | changes)
