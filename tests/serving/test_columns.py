"""A model reads a CSV as its training did."""

import numpy as np
import pytest

from metriclab import load
from metriclab.cli.main import main
from metriclab.serving import update_index

OWN = "data.path_column=file", "data.label_column=sku", "data.box_columns=[l,t,r,b]"


@pytest.fixture
def tables(makers, tmp_path):
    """The same rows under the user's own names, and under the usual ones."""
    rows = ""
    for number in range(40):
        makers.draw_photo(tmp_path / f"{number}.png", number % 10, number)
        rows += f"{number}.png,item {number % 10},5,5,20,30\n"
    (tmp_path / "own.csv").write_text(f"Our stock\nFile,SKU,l,t,r,b\n{rows}")
    (tmp_path / "usual.csv").write_text(f"path,label,x0,y0,x1,y1\n{rows}")
    return tmp_path / "own.csv", tmp_path / "usual.csv"


def test_a_run_and_its_index_know_the_columns_of_its_csv(tables, train, tmp_path):
    own, usual = tables
    run = train("data=csv", f"data.root={own}", *OWN, "backbone=tiny", "trainer.max_steps=0", "batch_size=8")
    update_index(load(run.path), own, index := tmp_path / "stock.index")
    for model in load(run.path), load(index):
        found, expected = model.embed_collection(own), model.embed_collection(usual)
        assert found.labels.tolist() == expected.labels.tolist() == [f"item {n % 10}" for n in range(40)]
        np.testing.assert_array_equal(found.vectors, expected.vectors)
        np.testing.assert_array_equal(model.embed(own), expected.vectors)
        assert not np.allclose(model.embed(tmp_path / "0.png"), found.vectors[:1])  # the box counts
    assert main(["search", str(index), str(own), "--picture", str(tmp_path / "found.png")]) == 0
