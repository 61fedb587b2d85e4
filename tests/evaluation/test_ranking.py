"""Every route against a plain float64 loop, and against the others bit for bit."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from metriclab.errors import InputError
from metriclab.evaluation import Evaluator, evaluate, nearest, neighbours, rank_counting, ranking

KS = (1, 3, 10)
METRICS = ["cosine", "euclidean"]
ROUTES = ["faiss", "dense", "tiled", "one-way", "shortlists", "torch"]

pytestmark = pytest.mark.usefixtures("small_blocks")


def distances(queries, gallery, metric):
    return cdist(queries, gallery, "sqeuclidean" if metric == "euclidean" else metric)


def plain_loop(
    metric, embeddings, labels, gallery=None, gallery_labels=None, groups=None, gallery_groups=None
):
    if gallery is None:
        groups = np.arange(len(labels)) if groups is None else groups
        gallery, gallery_labels, gallery_groups = embeddings, labels, groups
    records = []
    for query, row in enumerate(distances(embeddings, gallery, metric)):
        order = np.argsort(row, kind="stable")
        if groups is not None:
            order = order[gallery_groups[order] != groups[query]]
        right = gallery_labels[order] == labels[query]
        if r := right.sum():
            precision = right.cumsum() / np.arange(1, len(right) + 1)
            records.append(
                {f"recall@{k}": right[:k].any() for k in KS}
                | {f"precision@{k}": right[:k].sum() / k for k in KS}
                | {"r_precision": right[:r].mean(), "map@r": (precision * right)[:r].sum() / r}
                | {"map": precision[right].mean(), "mrr": 1 / (right.argmax() + 1)}
            )
    return {name: np.array([record[name] for record in records], float) for name in records[0]}


@pytest.fixture
def route(request, monkeypatch):
    """Also the tiled route without its symmetry and with shortlists, and the GPU's code on the CPU."""
    monkeypatch.setattr(ranking, "_worth_shortlisting", lambda *_: request.param == "shortlists")
    monkeypatch.setattr(neighbours, "_default_gpu", lambda: "cpu")
    if request.param == "one-way":
        monkeypatch.setattr(ranking, "_MAX_POSITIVE_KEYS", 0)
    return {"one-way": "tiled", "shortlists": "tiled", "torch": "gpu"}.get(request.param, request.param)


def awkward(kind, metric, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(110, size=600)
    vectors = random.normal(size=(110, 24))[labels] + random.normal(size=(600, 24))
    if kind == "sorted":
        vectors, labels = vectors[labels.argsort()], np.sort(labels)
    elif kind == "noise":
        vectors = random.normal(size=vectors.shape)
    elif kind == "one huge class":
        labels[::3] = 0
    elif kind == "duplicates":
        vectors = vectors[random.integers(200, size=600)]
    elif kind == "mostly one vector":
        vectors[random.random(600) < 0.7] = vectors[0]
    elif kind == "binary codes":
        vectors = np.sign(vectors[:, :16])
    elif kind == "whole numbers":
        vectors = np.rint(vectors) + 1000 * (metric == "euclidean")
    elif kind == "far from the origin":
        vectors += 1e4
    elif kind == "outlier":
        vectors[7] *= 1e7
    elif kind in ("huge", "tiny"):
        vectors *= 1e30 if kind == "huge" else 1e-30
    return vectors.astype(np.float32), labels


KINDS = ["sorted", "noise", "one huge class", "duplicates", "mostly one vector", "outlier", "huge", "tiny"]
# Under cosine these hold ties or near-ties that the plain loop's own rounding orders differently.
EUCLIDEAN_KINDS = ["whole numbers", "far from the origin"]
CASES = [(kind, metric) for kind in [*KINDS, "binary codes"] for metric in METRICS]


def assert_matches_plain_loop(metric, route, extras, *data):
    summary, found = Evaluator(KS, metric, route, extras).detailed(*data)
    expected = plain_loop(metric, *data)
    # From an outlier all rows are equally far, within float32 rounding.
    typical = np.abs(data[0]).max(axis=1)[found.relevant > 0] < 1e5 * np.median(np.abs(data[0]).astype(float))
    assert summary["queries"] == len(expected["map"])
    for name, values in found.scores.items():
        np.testing.assert_allclose(values[found.relevant > 0][typical], expected[name][typical], atol=1e-12)


@pytest.mark.parametrize("route", ROUTES, indirect=True)
@pytest.mark.parametrize(("kind", "metric"), CASES + [(kind, "euclidean") for kind in EUCLIDEAN_KINDS])
def test_leave_one_out_matches_a_plain_loop(kind, metric, route):
    assert_matches_plain_loop(metric, route, [], *awkward(kind, metric))


@pytest.mark.parametrize("route", ROUTES, indirect=True)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("extras", [[], ["map", "mrr"]])
@pytest.mark.parametrize("setup", ["groups", "gallery", "gallery and groups"])
def test_galleries_groups_and_whole_rankings_match_a_plain_loop(setup, extras, metric, route):
    vectors, labels = awkward("sorted", metric, seed=1)
    vectors[::50] = vectors[1::50]
    groups = np.arange(600) // 4 if "groups" in setup else None  # some span two classes
    if "gallery" in setup:
        ours, theirs = np.arange(600) % 4 == 0, np.arange(600) % 8 > 0
        data = [vectors[ours], labels[ours], vectors[theirs], labels[theirs]]
        data += [] if groups is None else [groups[ours], groups[theirs]]
    else:
        data = [vectors, labels, None, None, groups]
    assert_matches_plain_loop(metric, route, extras, *data)


@pytest.mark.parametrize("route", ["faiss", "tiled", "one-way", "shortlists", "torch"], indirect=True)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("spread", "offset"), [(1e-2, 0), (1e-4, 0), (1e-6, 0), (0.1, 3), (0.1, 1e3), (1, 1e5)]
)
def test_routes_agree_bit_for_bit_on_near_ties(spread, offset, metric, route, monkeypatch):
    monkeypatch.setattr(rank_counting, "_MEASURE_COST", 0)
    random = np.random.default_rng(2)
    centres = random.integers(30, size=600)
    vectors = random.normal(size=(30, 200))[centres] + spread * random.normal(size=(600, 200)) + offset
    labels = centres * 3 + random.integers(3, size=600)
    expected = evaluate(vectors, labels, metric=metric, route="dense", per_query=True)
    assert evaluate(vectors, labels, metric=metric, route=route, per_query=True) == expected


@pytest.mark.parametrize(
    ("route", "offset"), [("faiss", 0), ("one-way", 0), ("tiled", 0), ("tiled", 200)], indirect=["route"]
)
def test_fast_routes_rank_ordinary_data_without_the_dense_search(route, offset, monkeypatch):
    left = []
    monkeypatch.setattr(
        neighbours, "_search_dense", lambda pairwise, groups, queries, *_: left.extend(queries)
    )
    vectors, labels = awkward("sorted", "cosine")
    assert evaluate(vectors + offset, labels, route=route)["map@r"] > 0.3
    assert left == []


@pytest.mark.parametrize("order", [np.arange(1200) % 24, np.arange(1200) // 50], ids=["cycled", "sorted"])
def test_shortlists_rank_nearly_all_of_medium_classes_in_any_order(order, monkeypatch):
    random = np.random.default_rng(3)
    vectors = random.normal(size=(24, 32))[order] + 1.5 * random.normal(size=(1200, 32))
    expected = evaluate(vectors, order, route="dense", per_query=True)
    left, search = [], ranking.search
    monkeypatch.setattr(ranking, "search", lambda *args: left.extend(args[2]) or search(*args))
    monkeypatch.setattr(ranking, "_count_in_tiles", None)
    assert evaluate(vectors, order, route="tiled", per_query=True) == expected
    assert len(left) < 24


@pytest.mark.parametrize("route", ["auto", "faiss", "dense", "torch"], indirect=True)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["noise", "duplicates", "mostly one vector", "binary codes"])
def test_nearest_matches_a_stable_sort(kind, metric, route):
    vectors, _ = awkward(kind, metric)
    for queries, gallery in [(vectors[:1], vectors), (vectors[:200], vectors[100:]), (vectors, None)]:
        matrix = cdist(queries, vectors if gallery is None else gallery, metric)
        if gallery is None:
            np.fill_diagonal(matrix, np.inf)
        scores, rows = nearest(queries, gallery, np.int64(7), metric, route=route)
        np.testing.assert_array_equal(rows, np.argsort(matrix, kind="stable")[:, :7])
        expected = np.take_along_axis(matrix, rows, axis=1)
        np.testing.assert_allclose(scores, 1 - expected if metric == "cosine" else expected, atol=1e-6)


def test_nearest_returns_only_rows_that_exist():
    vectors = np.array([[1.0, 0], [0, 1]])
    assert nearest([[1, 2]], vectors, 5)[1].tolist() == [[1, 0]]
    assert nearest(vectors, None, 5)[1].tolist() == [[1], [0]]
    assert nearest(vectors[:1], None, 5)[1].shape == (1, 0)


def test_two_identical_vectors_find_each_other_and_not_themselves():
    vectors = np.array([[1.0, 0], [1, 0], [0, 1], [-1, 0.1]])
    assert nearest(vectors, None, 1)[1][:2, 0].tolist() == [1, 0]
    queries = evaluate(vectors, ["a", "b", "a", "b"], per_query=True)["per_query"]
    assert [query["recall@1"] for query in queries[:2]] == [0, 0]


def test_the_default_searches_with_faiss(clusters, monkeypatch):
    import faiss

    calls, knn = [], faiss.knn
    monkeypatch.setattr(faiss, "knn", lambda *args: calls.append(len(args[0])) or knn(*args))
    assert evaluate(*clusters())["queries"] == sum(calls)


def test_the_tiled_route_loads_no_heavy_library():
    code = (
        "import sys, numpy, metriclab;"
        "metriclab.evaluate(numpy.random.rand(99, 4), numpy.arange(99) // 3, route='tiled');"
        "print({'faiss', 'torch', 'numba', 'sklearn', 'hydra'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", ["mostly one vector", "one huge class", "binary codes"])
@pytest.mark.parametrize("extras", [["knn"], ["map"]])
def test_the_faiss_route_hands_nothing_to_another_search(kind, extras, monkeypatch):
    data = awkward(kind, "cosine")
    expected = evaluate(*data, extras=extras, route="dense", per_query=True)
    monkeypatch.setattr(neighbours, "_search_dense", None)
    monkeypatch.setattr(ranking, "_MIN_TILED_PAIRS", 0)
    monkeypatch.setattr(ranking, "_count_in_tiles", None)
    assert evaluate(*data, extras=extras, route="faiss", per_query=True) == expected


def test_defaults_never_import_faiss_on_macos(clusters, monkeypatch):
    vectors, labels = clusters()

    def results():
        scores = evaluate(vectors, labels, extras=["map", "knn"], fars=[0.1]), evaluate(vectors, labels)
        return scores, nearest(vectors, None, 3)[1].tolist()

    expected = results()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "faiss", None)  # an import now fails
    assert results() == expected


def test_a_missing_device_is_named(clusters, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="needs a CUDA device"):
        evaluate(*clusters(), route="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("kind", "metric"), CASES)
def test_gpu_agrees_with_the_cpu_bit_for_bit(kind, metric, monkeypatch):
    vectors, labels = awkward(kind, metric)
    options = {"metric": metric, "groups": np.arange(600) // 2, "per_query": True}
    expected = [
        evaluate(vectors, labels, route="dense", extras=extras, **options) for extras in ([], ["map"])
    ]
    expected_rows = nearest(vectors[:50], vectors, 5, metric, route="dense")[1]

    monkeypatch.setattr(neighbours, "_search_dense", None)  # any CPU route would now fail
    on_gpu, gpu_labels = torch.from_numpy(vectors).cuda(), torch.from_numpy(labels).cuda()
    with torch.autocast("cuda"):
        assert evaluate(on_gpu, gpu_labels, **options) == expected[0]
        assert evaluate(vectors, labels, route="gpu", extras=["map"], **options) == expected[1]
        np.testing.assert_array_equal(nearest(on_gpu[:50], on_gpu, 5, metric)[1], expected_rows)
