import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageColor

from metriclab.errors import InputError
from metriclab.evaluation import evaluate
from metriclab.reports import colours
from metriclab.reports.pictures import read_pictures, retrieval_picture, save_pictures
from tests.reports.fake_runs import photos, start_run

LABELS = list("abcdef") * 8


def row_of(thumbnail):
    return int(thumbnail.path.removesuffix(".png"))


@pytest.mark.parametrize("case", ["plain", "groups", "gallery"])
def test_examples_agree_with_brute_force_and_the_evaluator(tmp_path, case):
    groups = np.arange(len(LABELS)) // 12 if case == "groups" else np.arange(len(LABELS))
    queries, embeddings = photos(tmp_path / "q", LABELS, groups.astype(str) if case == "groups" else None)
    gallery, searched = photos(tmp_path / "g", LABELS[:30], seed=1) if case == "gallery" else (None, None)
    folder = start_run(tmp_path / "run")
    save_pictures(folder, queries, embeddings, gallery, searched)

    distances = np.linalg.norm(embeddings[:, None] - (embeddings if searched is None else searched), axis=2)
    if gallery is None:
        distances[groups[:, None] == groups] = np.inf
    each = evaluate(
        embeddings, LABELS, searched, gallery and gallery.labels, groups=queries.groups, per_query=True
    )
    scores = [query["map@r"] for query in each["per_query"]]
    examples = read_pictures(folder).examples
    assert [example.kind for example in examples] == ["best"] * 4 + ["typical"] * 4 + ["worst"] * 4
    assert sorted(example.map_at_r for example in examples[:4]) == pytest.approx(sorted(scores)[-4:])
    assert sorted(example.map_at_r for example in examples[8:]) == pytest.approx(sorted(scores)[:4])
    for example in examples:
        query, rows = row_of(example.query), list(map(row_of, example.neighbours))
        assert rows == distances[query].argsort()[:8].tolist()
        assert example.map_at_r == pytest.approx(scores[query])
        assert [shown.label for shown in example.neighbours] == [LABELS[row] for row in rows]
        assert [shown.distance for shown in example.neighbours] == pytest.approx(
            distances[query, rows], abs=1e-4
        )
        for shown in (example.query, *example.neighbours):
            image = Image.open(io.BytesIO(base64.b64decode(shown.jpeg)))
            assert image.size == (112, 56)
            assert image.getpixel((0, 0))[0] == pytest.approx(4 * row_of(shown), abs=3)


def test_three_photos_show_only_what_there_is_and_outlive_their_files(tmp_path):
    folder = start_run(tmp_path / "run")
    save_pictures(folder, *photos(tmp_path / "q", ["a", "a", "alone"]))
    shutil.rmtree(tmp_path / "q")
    examples = read_pictures(folder).examples
    assert sorted((row_of(example.query), len(example.neighbours)) for example in examples) == [
        (0, 2),
        (1, 2),
    ]
    assert retrieval_picture(folder).mode == "RGB"


def stored(folder, version=1):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, "JPEG")
    jpeg = base64.b64encode(file.getvalue()).decode()
    query, *neighbours = ({"path": "x.jpg", "label": label, "distance": 0.5, "jpeg": jpeg} for label in "aab")
    example = {"kind": "best", "map_at_r": 1.0, "relevant": 1, "query": query, "neighbours": neighbours}
    content = {"format": version, "ranked": 2, "examples": [example]}
    (folder.path / "pictures.json").write_text(json.dumps(content))
    return folder


def test_format_1_is_drawn_with_right_and_then_wrong(tmp_path):
    pixels = np.asarray(retrieval_picture(stored(start_run(tmp_path / "run"))))
    right, wrong = (
        np.flatnonzero((pixels == ImageColor.getrgb(colour)).all(axis=2).any(axis=0))
        for colour in (colours.RIGHT, colours.WRONG)
    )
    assert len(right) == len(wrong) == 80
    assert right.max() < wrong.min()


def test_absent_newer_and_damaged_files(tmp_path):
    folder = start_run(tmp_path / "run")
    assert retrieval_picture(folder) is None
    with pytest.raises(InputError, match="Upgrade"):
        read_pictures(stored(folder, version=2))
    (folder.path / "pictures.json").write_text('{"format": 1, "examples": [{}]}')
    with pytest.raises(InputError, match="damaged"):
        read_pictures(folder)
