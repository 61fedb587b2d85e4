import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from metriclab.errors import InputError
from metriclab.reports.comparison import compare
from metriclab.reports.pages import comparison_page, run_page
from metriclab.reports.pictures import read_pictures
from tests.reports.fake_runs import photos, scored_run, seeded_runs, start_run, whole_run, write_sweep

MARKUP = "\"'><em onclick=x>{{ 7 }} $a_^b$ &amp; 鳥"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, pieces = [], []
        self.handle_starttag = lambda tag, attributes: self.tags.append((tag, dict(attributes)))
        self.handle_data = pieces.append
        self.feed(source)
        self.text = " ".join(" ".join(pieces).split())

    def values(self, attribute, tag=None):
        return [its[attribute] for name, its in self.tags if attribute in its and tag in (None, name)]

    def is_inert(self):
        active = {"script", "link", "em"} & {tag for tag, _ in self.tags} or self.values("onclick")
        return not active and all(url.startswith("data:") for url in self.values("src") + self.values("href"))


def test_a_run_page_has_every_section_and_keeps_labels_as_text(tmp_path):
    folder = whole_run(tmp_path / "run", *photos(tmp_path / "photos", [MARKUP, "b", "c"] * 6))
    shutil.rmtree(tmp_path / "photos")
    page = Page(run_page(folder.path))

    plots = {alt.removeprefix("Plot: ") for alt in page.values("alt") if alt.startswith("Plot: ")}
    assert plots == {"Recall@K", "Similarities", "Validation scores", "Loss", "Learning rate"}
    for heading in ("Map of the embeddings", "Most confused classes", "Best queries", "Worst queries"):
        assert heading in page.text
    assert f"MAP@R {100 * folder.metrics()['test']['map@r']:.1f} %" in page.text
    assert len(page.values("cx", "circle")) == 18
    assert page.values("class", "figure") == [
        mark
        for example in read_pictures(folder).examples
        for mark in [
            "query",
            *("right" if n.label == example.query.label else "wrong" for n in example.neighbours),
        ]
    ]
    assert MARKUP in page.text
    assert page.is_inert()


def test_queries_search_the_gallery(tmp_path):
    queries = photos(tmp_path / "q", ["a", "b", "c"], noise=0)
    gallery, embeddings = photos(tmp_path / "g", ["a", "b", "c"] * 2, noise=0)
    gallery = replace(gallery, labels=gallery.labels[[1, 0, 2] * 2])
    page = Page(run_page(whole_run(tmp_path / "run", *queries, gallery, embeddings).path))
    assert "a b 1 of 1 b a 1 of 1" in page.text
    assert len(page.values("cx", "circle")) == 6


@pytest.mark.parametrize("labels", ["aa", "aaaa"])
def test_one_small_class(tmp_path, labels):
    page = Page(run_page(whole_run(tmp_path / "run", *photos(tmp_path / "photos", list(labels))).path))
    assert "There are none." in page.text


def test_an_unfinished_run_shows_how_far_it_is(tmp_path):
    folder = start_run(tmp_path / "run")
    assert "logged 0 of 100 steps" in Page(run_page(folder.path)).text
    folder.curves_file.write_text("step,train/loss\n10,0.5\n20,nan\n")
    page = Page(run_page(folder.path))
    assert "logged 20 of 100 steps" in page.text
    assert page.values("alt") == ["Plot: Loss"]


@pytest.mark.parametrize(
    ("metrics", "text"),
    [
        ({"val": None}, "the last"),
        ({"test": None, "baseline": None}, "Validation scores Recall@1 95.0 %"),
        ({"val": None, "test": None, "baseline": None}, "neither validation nor test"),
        ({"kept": "baseline"}, "never beat the untrained model"),
    ],
)
def test_a_run_with_parts_missing(tmp_path, metrics, text):
    assert text in Page(run_page(scored_run(tmp_path / "run", 0.3, metrics=metrics).path)).text


@pytest.mark.parametrize("name", ["test.npz", "curves.csv"])
def test_a_damaged_file_is_named(tmp_path, name):
    folder = scored_run(tmp_path / "run", 0.3)
    (folder.path / name).write_text("half of\na file")
    with pytest.raises(InputError, match=f"{name} is damaged"):
        run_page(folder.path)


def test_a_comparison_page(tmp_path):
    seeded_runs(tmp_path / "a", [0.3, 0.32, 0.34], loss=MARKUP, settings={"data.root": MARKUP})
    seeded_runs(tmp_path / "b", [0.29, 0.33, 0.31], loss="lmnn")
    write_sweep(tmp_path, (MARKUP, "skipped", MARKUP, []))
    page = Page(comparison_page(compare([tmp_path])))
    assert f"loss={MARKUP} 3 57.00 ± 4.97 32.00 ± 4.97" in page.text
    assert "−1.00 ± 4.97 within noise" in page.text
    assert f"skipped {MARKUP} {MARKUP}" in page.text
    assert page.is_inert()
