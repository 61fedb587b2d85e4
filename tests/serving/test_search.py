import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from metriclab.errors import InputError
from metriclab.evaluation import nearest
from metriclab.serving import Embeddings, Index, Match, Model, Result, save_picture, update_index
from metriclab.serving.embeddings import HeldOut


@pytest.fixture
def build(model, tagged, tmp_path):
    def build(vectors, labels, model=model, **options):
        update_index(model, tagged(vectors, labels), tmp_path / "index", rebuild=True, **options)
        return Index(tmp_path / "index", "cpu")

    return build


def rows_of(results):
    return np.array([[int(match.path) for match in result.matches] for result in results])


@pytest.mark.parametrize("k", [1, 5, 70, 1000])
@pytest.mark.parametrize("exact", [False, True])
def test_the_ranking_is_the_evaluators_ties_included(build, tagged, makers, k, exact):
    vectors, labels = makers.clustered(40, 10)
    vectors[np.random.default_rng(0).permutation(400)[:60]] = vectors[7]
    queries = np.concatenate([vectors[::9], makers.clustered(5, 1, seed=1)[0]])
    results = build(vectors, labels).search(tagged(queries, [""] * len(queries)), np.int64(k), exact=exact)
    scores, rows = nearest(queries, vectors, k)
    np.testing.assert_array_equal(rows_of(results), rows)
    np.testing.assert_allclose(
        [[match.similarity for match in r.matches] for r in results], scores, atol=1e-7
    )


def test_an_approximate_index_has_the_recall_that_it_states(build, tagged, makers):
    vectors, labels = makers.clustered(500, 9, noise=0.8)
    asked = np.arange(len(vectors)) % 9 == 0
    index = build(vectors[~asked], labels[~asked], exact_up_to=0)
    queries, truth = tagged(vectors[asked], labels[asked]), nearest(vectors[asked], vectors[~asked], 10)[1]
    found = rows_of(index.search(queries, 10))
    recall = (found[:, :, None] == truth[:, None]).any(axis=1).mean()
    assert 0.95 < recall < 1 and index.recall == pytest.approx(recall, abs=0.015)
    assert f"{index.recall:.1%}" in str(index)
    np.testing.assert_array_equal(rows_of(index.search(queries, 10, exact=True)), truth)
    everything = rows_of(index.search(tagged(vectors[:1], [""]), 5000))  # more than its probed lists hold
    assert sorted(everything[0]) == list(range(4000))


@pytest.mark.parametrize("exact_up_to", [0, 10**6])
def test_a_query_finds_alone_what_it_finds_among_others(build, tagged, makers, exact_up_to):
    vectors, labels = makers.clustered(150, 8)
    vectors[:40] = vectors[7]
    index, queries = build(vectors, labels, exact_up_to=exact_up_to), vectors[::50]
    together = index.search(tagged(queries, [""] * len(queries)), 10)
    alone = [index.search(tagged(query[None], [""]), 10)[0] for query in queries]
    assert [result.matches for result in alone] == [result.matches for result in together]


def test_the_false_match_rate_holds_whatever_the_size_of_the_index(model, build, tagged, makers):
    parts = {
        part: HeldOut(*makers.clustered(1000, 2, seed=seed)) for seed, part in enumerate(["val", "test"], 1)
    }
    calibrated, strangers = Model(model.stored, parts.get, "cpu"), tagged(*vars(parts["test"]).values())
    thresholds = []
    for classes, exact_up_to in [(2, 10**6), (1000, 10**6), (1000, 0)]:
        index = build(*makers.clustered(classes, 3), calibrated, exact_up_to=exact_up_to)
        for rate in (0.2, 0.05):
            named = np.mean([r.label is not None for r in index.search(strangers, 1, false_match_rate=rate)])
            assert named == pytest.approx(rate, rel=0.4)
            assert index.threshold(rate).test_rate == pytest.approx(named, abs=0.001)
        thresholds.append(index.threshold().similarity)
    assert thresholds[0] + 0.1 < thresholds[1]
    assert index.threshold(1e-9).false_match_rate == 1 / 2001


def test_validation_classes_in_the_index_are_no_false_matches(model, build, makers):
    val = HeldOut(*makers.clustered(30, 4, noise=0.2))
    calibrated = Model(model.stored, {"val": val}.get, "cpu")
    for labels, source in [
        (val.labels, "validation photos"),
        (np.strings.add("renamed/", val.labels), "of the index's own photos"),
        ([""] * 120, "validation photos that searched each other, not this index"),
    ]:
        threshold = build(val.vectors, labels, calibrated).threshold()
        assert threshold.source == source and 0.3 < threshold.similarity < 0.7


def test_the_rate_holds_among_things_more_alike_than_the_validation_classes(model, build, tagged, makers):
    calibrated = Model(model.stored, {"val": HeldOut(*makers.clustered(100, 2, seed=1))}.get, "cpu")
    vectors, labels = makers.clustered(600, 2)
    vectors[:, 0] += 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    results = build(vectors[:600], labels[:600], calibrated).search(tagged(vectors[600:], labels[600:]), 1)
    assert 0.02 < np.mean([result.label is not None for result in results]) < 0.09


def test_a_rate_that_is_clearly_too_high_on_test_classes_raises_the_threshold(model, build, makers):
    def leaning(classes, lean, seed):
        vectors, labels = makers.clustered(classes, 2, seed=seed)
        vectors[:, 0] += lean
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels

    parts = {"val": HeldOut(*leaning(200, 0, 1)), "test": HeldOut(*leaning(200, 1, 2))}
    threshold = build(leaning(200, 1, 3)[0], [""] * 400, Model(model.stored, parts.get, "cpu")).threshold()
    assert threshold.raised_from > 0.3 and 0.03 < threshold.test_rate <= 0.05 and "raised" in str(threshold)


@pytest.mark.parametrize("own_queries", [False, True])
def test_both_errors_and_the_confidence_are_as_stated(build, tagged, makers, own_queries):
    vectors, labels = makers.clustered(600, 10, noise=0.9)
    row, known = np.arange(6000), np.arange(6000) < 3000
    indexed = known & (row % 10 < 4)
    if own_queries:  # worse photos than the index's
        vectors[~indexed] += np.random.default_rng(1).normal(0, 0.08, (4800, 32))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    index, asked = build(vectors[indexed], labels[indexed]), row % 10 >= 7
    if own_queries:
        index.calibrate(tagged(vectors[(tried := np.isin(row % 10, (4, 5, 6)))], labels[tried]))
    results, stated = index.search(vectors[asked], 1), index.threshold()
    refused, known = np.array([result.label is None for result in results]), known[asked]
    assert 1 - refused[~known].mean() == pytest.approx(0.05, abs=0.03)
    assert stated.false_matches.low < stated.false_matches.value < stated.false_matches.high
    assert refused[known].mean() == pytest.approx(stated.false_rejections.value, abs=0.08)
    right = np.array([result.nearest for result in results]) == labels[asked]
    confidence = np.array([result.confidence for result in results])
    for third in np.array_split(confidence.argsort(), 3):
        assert confidence[third].mean() == pytest.approx(right[third].mean(), abs=0.08)


@pytest.mark.parametrize(("codes", "dim"), [("float32", 16), ("int8", None), ("int8", 16), ("binary", None)])
def test_smaller_codes_find_the_same_things_exactly_or_approximately(build, makers, codes, dim):
    vectors, labels = makers.clustered(300, 5, noise=0.15)
    gallery = np.arange(1500) % 5 > 0
    best = []
    for exact_up_to in (10**6, 0):
        index = build(vectors[gallery], labels[gallery], exact_up_to=exact_up_to, dim=dim, codes=codes)
        results = index.search(vectors[~gallery], 1)
        assert np.mean([result.nearest for result in results] == labels[~gallery]) > 0.97
        assert np.mean([result.label is None for result in results]) < 0.15 and "MAP@R" in index.costs[0]
        best.append([result.matches[0].similarity for result in results])
    assert np.isclose(*best, atol=1e-5).mean() > 0.97


def test_on_macos_faiss_is_not_loaded_beside_torch(build, makers, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delitem(sys.modules, "faiss", raising=False)
    vectors, labels = makers.clustered(300, 4)
    index = build(vectors, labels, exact_up_to=0)
    assert index.search(vectors[7])[0].matches[0].path == "7" and index.recall is None
    assert "torch" in sys.modules and "faiss" not in sys.modules
    monkeypatch.undo()
    assert index.recall > 0.9


def test_with_no_validation_part(model, build, tagged, makers):
    vectors, labels = makers.clustered(30, 4)
    bare = Model(model.stored, device="cpu")
    assert build(vectors, labels, bare).threshold().source == "of the index's own photos"
    index, stranger = build(vectors, [""] * 120, bare), tagged(*makers.clustered(1, 1, seed=5))
    assert index.threshold() is None and index.search(stranger)[0].label == ""
    assert index.search(stranger, threshold=0.9)[0].label is None


def test_an_index_of_one_photo(model, photos, tmp_path):
    update_index(model, photos / "c0/0.png", tmp_path / "index")
    index = Index(tmp_path / "index", "cpu")
    assert [len(result.matches) for result in index.search(photos / "c0")] == [1] * 4
    assert index.duplicates() == index.suspects() == index.search([]) == index.search([], exact=True) == []


def test_duplicates_and_suspects(build, makers):
    vectors, labels = makers.clustered(10, 30, noise=0.4)
    vectors[100:115] = vectors[100]  # more copies than a list of neighbours holds
    vectors[1] = (near := vectors[0] + 0.05 * vectors[200]) / np.linalg.norm(near)
    labels[50], labels[250] = labels[299], ""
    index = build(vectors, labels)
    assert [[int(m.path) for m in same] for same in index.duplicates(0.98)] == [list(range(100, 115)), [0, 1]]
    assert [len(same) for same in index.duplicates(1)] == [15]
    (suspect,) = index.suspects()
    assert (suspect.path, suspect.label) == ("50", "0-9")
    assert [match.label for match in suspect.neighbours] == ["0-1"] * 5


def test_wrong_arguments(build, tagged, makers):
    vectors, labels = makers.clustered(3, 3)
    index, queries = build(vectors, labels), tagged(vectors, labels)
    for options in [{"k": 0}, {"k": 1.5}, {"threshold": 80}, {"threshold": np.nan}, {"false_match_rate": 5}]:
        with pytest.raises(InputError, match="must"):
            index.search(queries, **options)
    with pytest.raises(InputError, match="another model"):
        index.search(Embeddings(vectors, labels, labels, "0123"))
    with pytest.raises(InputError, match=r"Row 0 .* length 1"):
        tagged(2 * vectors, labels)


def test_the_picture_shows_the_photos_or_grey_where_they_are_gone(model, photos, tmp_path):
    update_index(model, photos, tmp_path / "index")
    query = Image.open(photos / "c3/0.png")
    results = Index(tmp_path / "index", "cpu").search([query, query], 3)

    def centres():
        save_picture(results, tmp_path / "results.png", [query, query])
        sheet = Image.open(tmp_path / "results.png")
        return sheet.getpixel((88, 50)), sheet.getpixel((272, 50))

    of_query, of_match = centres()
    assert of_query == of_match != (238, 238, 238)
    with pytest.raises(InputError, match="is an input"):
        save_picture(results, photos / "c3/0.png")
    shutil.rmtree(photos)
    assert centres() == (of_query, (238, 238, 238))


def test_the_picture_crops_to_a_box_as_the_model_does(photos, tmp_path):
    def drawn(box):
        photo = str(photos / "c3/0.png")
        save_picture([Result(photo, "a", [Match(photo, "a", 1, box)])], tmp_path / "results.png")
        return (tmp_path / "results.png").read_bytes()

    assert drawn((-5, -5, 1e5, 1e5)) == drawn(None) != drawn((0, 0, 9, 9))
