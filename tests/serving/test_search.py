import shutil

import numpy as np
import pytest
from PIL import Image

from metriclab.errors import InputError
from metriclab.evaluation import nearest
from metriclab.serving import Embeddings, Index, Match, Model, Result, save_picture, update_index
from metriclab.serving.model import HeldOut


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
    np.testing.assert_array_equal([[match.similarity for match in r.matches] for r in results], scores)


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
    everything = rows_of(index.search(tagged(vectors[:1], [""]), 5000))  # more than its cells hold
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
