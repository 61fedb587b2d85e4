import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from metriclab.cli.main import main
from metriclab.experiments.tabular.csv_reader import CsvReader
from metriclab.experiments.tabular.rows import Columns

ROWS = 120
SMALL = ("--set", "n_estimators=10")


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def rows():
    """`signal` gives the class and `noise` drowns it; `colour` and `signal` give the amount."""
    rng = np.random.default_rng(0)
    body = []
    for i in range(ROWS):
        signal, noise = i % 2 + rng.normal(0, 0.05), rng.normal(0, 100)
        colour = rng.choice(["red", "green", "blue"])
        body.append([signal, noise, colour, signal + 10 * (colour == "red"), ["007", "=7"][i % 2]])
    return [["signal", "noise", "colour", "amount", "kind"], *body]


@pytest.fixture
def table(tmp_path, rows):
    return write(tmp_path / "table.csv", rows)


@pytest.fixture
def arrays(rows):
    cells = np.array(rows[1:])
    return {"x": cells[:, :2].astype(float), "y": cells[:, -1]}


@pytest.fixture
def fit(capsys):
    def call(*arguments):
        assert main(["fit", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def refusal(capsys):
    def call(*arguments):
        assert main(["fit", *map(str, arguments)]) == 2
        printed = capsys.readouterr()
        assert printed.out == ""
        return printed.err

    return call


def test_lmnn_beats_its_baseline(fit, table):
    result = fit("lmnn", table, "--target", "kind", "--ignore", "amount")
    assert result.keys() == {"metric", "error", "baseline_error"}
    assert (result["metric"], result["error"]) == ("error_rate", 0)
    assert result["baseline_error"] > 0.2


def test_standardizing_reaches_the_baseline(fit, table):
    assert fit("lmnn", table, "--target", "kind", "--standardize")["baseline_error"] < 0.1


def test_regression_uses_the_text_column(fit, table):
    result = fit("arf", table, "--target", "amount", *SMALL)
    assert result["metric"] == "rmse"
    assert (
        result["error"] < 1 < fit("arf", table, "--target", "amount", "--ignore", "colour", *SMALL)["error"]
    )


def test_the_baseline_is_the_forest_without_alternation(fit, table):
    command = ("arf", table, "--target", "amount", *SMALL)
    result = fit(*command)
    assert result["error"] != result["baseline_error"] == fit(*command, "--set", "alternating=False")["error"]
    assert fit(*command) == result != fit(*command, "--seed", 1)


def test_scores_only_rows_it_has_not_seen(fit, table):
    assert fit("adf", table, "--target", "kind", "--features", "noise", *SMALL)["error"] > 0.3


def test_a_test_table_replaces_the_holdout(fit, table, rows, tmp_path):
    swapped = [rows[0], *([*row[:-1], "007" if row[-1] == "=7" else "=7"] for row in rows[1:])]
    test = write(tmp_path / "test.csv", swapped)
    assert fit("adf", table, "--target", "kind", "--test", test, *SMALL)["error"] == 1


def test_prints_counts_and_what_it_left_out(rows, tmp_path, capsys):
    named = [["", "name", *rows[0]], *([i, f"row {i}", *row] for i, row in enumerate(rows[1:]))]
    assert main(["fit", "lmnn", str(write(tmp_path / "t.csv", named)), "--target", "kind"]) == 0
    printed = capsys.readouterr()
    assert "30 held-out rows, after fitting on 90" in printed.out
    assert "Euclidean 3-NN" in printed.out
    assert "Column 1 has no name" in printed.err
    assert "'name' has a different text in every row" in printed.err


def test_predicts_a_table_with_other_column_order_and_new_text(fit, table, tmp_path):
    new = write(tmp_path / "new.csv", [["colour", "noise", "signal"], ["pink", 0, 1], ["red", 0, 0]])
    out = tmp_path / "results" / "out.csv"
    fit("adf", table, "--target", "kind", "--ignore", "amount", "--apply", new, "-o", out, *SMALL)
    assert read(out) == [["predicted kind"], ["'=7"], ["007"]]


def test_writes_transformed_rows(fit, table, tmp_path):
    out = tmp_path / "out.csv"
    fit("lmnn", table, "--target", "kind", "--set", "n_components=2", "--apply", table, "-o", out)
    header, *body = read(out)
    assert header == ["lmnn0", "lmnn1", "predicted kind"]
    mapped = np.array(body)[:, :2].astype(float)
    assert np.linalg.norm(mapped[::2, None] - mapped[1::2], axis=2).min() > 0.9


def test_several_regression_targets(fit, table, rows, tmp_path):
    out = tmp_path / "out.csv"
    fit("arf", table, "--target", "amount", "--target", "signal", "--apply", table, "-o", out, *SMALL)
    header, *body = read(out)
    assert header == ["predicted amount", "predicted signal"]
    np.testing.assert_allclose(np.array(body, float), [[row[3], row[0]] for row in rows[1:]], atol=1)


def test_npz_gives_what_the_csv_gives(fit, table, arrays, tmp_path):
    path, out = tmp_path / "table.npz", tmp_path / "out.npz"
    np.savez(path, **arrays, other_split=arrays["x"][:5], paths=arrays["y"])
    expected = fit("lmnn", table, "--target", "kind", "--features", "signal", "--features", "noise")
    assert fit("lmnn", path, "--target", "y", "--apply", path, "-o", out) == expected
    with np.load(out) as written:
        assert written["embeddings"].shape == (ROWS, 2)
        assert written["predictions"].tolist() == arrays["y"].tolist()


def test_columns_are_encoded_by_kind(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("Survey\n\nsize;zip;town;y\n1,5;10;NA;007\n2;20;b;7\n-3,25;10;b;7.0\n")
    rows = CsvReader(path, Columns(["y"], text=["zip"]), regression=False).rows
    assert rows.features.tolist() == [[1.5, 1, 0, 1, 0], [2, 0, 1, 0, 1], [-3.25, 0, 1, 1, 0]]
    assert rows.targets.tolist() == ["007", "7", "7"]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (1, "", "line 6: noise is blank"),
        (2, " ", "line 6: colour is blank"),
        (4, "", "line 6: kind is blank"),
        (1, "?", "line 6: noise '?' is not a number"),
        (1, "NaN", "line 6: noise 'NaN' is not a finite number"),
        (1, "1e300", "line 6: noise '1e300' is not a finite number"),
    ],
)
def test_refuses_a_bad_cell_by_row_and_column(refusal, rows, tmp_path, column, cell, message):
    rows[5][column] = cell
    assert message in refusal("adf", write(tmp_path / "t.csv", rows), "--target", "kind")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lmnn --target kynd", "Did you mean 'kind'"),
        ("adf --target amount", "metriclab fit arf"),
        ("arf --target colour", "is not a number"),
        ("adf --target kind --target colour", "once"),
        ("adf --target kind --features kind", "no column to learn from"),
        ("lmnn --target kind --set n_pases=2", "Did you mean 'n_passes'"),
        ("lmnn --target kind --set mu=2", "mu must be"),
        ("lmnn --target kind --set mu=-.5", "not -0.5"),
        ("lmnn --target kind --set n_passes=none", "not None"),
        ("lmnn --target kind --set n_neighbors=100", "90 training rows"),
        ("lmnn --target kind --holdout 1", "--holdout"),
        ("lmnn --target kind --seed -1", "--seed"),
        ("lmnn --target kind --apply table.csv", "go together"),
        ("lmnn --target kind --apply table.csv -o table.csv", "is an input"),
        ("lmnn --target kind --test other.npz", "both be CSV"),
        ("lmnn --target kind --test absent.csv", "Cannot read absent.csv"),
    ],
)
def test_refuses_bad_arguments(refusal, table, monkeypatch, arguments, message):
    monkeypatch.chdir(table.parent)
    method, *flags = arguments.split()
    assert message in refusal(method, table, *flags)


def test_column_order_changes_nothing(fit, table, rows, tmp_path):
    mirrored = write(tmp_path / "t.csv", [row[::-1] for row in rows])
    assert fit("arf", mirrored, "--target", "amount", *SMALL) == fit(
        "arf", table, "--target", "amount", *SMALL
    )


def test_refuses_a_row_of_totals(refusal, rows, tmp_path):
    signal, noise, amount = (sum(row[column] for row in rows[1:]) for column in (0, 1, 3))
    path = write(tmp_path / "t.csv", [*rows, [signal, noise, "Total", amount, "Total"]])
    assert "line 122: this row holds the totals" in refusal("adf", path, "--target", "kind")


def test_refuses_tables_with_nothing_to_learn(refusal, rows, tmp_path):
    assert "at least 8" in refusal("adf", write(tmp_path / "t.csv", rows[:5]), "--target", "kind")
    assert "one value" in refusal("adf", write(tmp_path / "t.csv", rows[::2]), "--target", "kind")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"more": np.zeros((ROWS, 3))}, "Choose with --features"),
        ({"x": np.zeros((5, 3))}, "no array of numbers"),
        ({"x": np.where(np.arange(2 * ROWS) == 7, np.nan, 0).reshape(-1, 2)}, "x[3, 1] is not a finite"),
        ({"y": np.zeros((ROWS, 2))}, "one label for each row"),
        ({"y": np.array([{}] * ROWS)}, "pickled"),
    ],
)
def test_refuses_bad_arrays(refusal, arrays, tmp_path, change, message):
    np.savez(tmp_path / "t.npz", **arrays | change)
    assert message in refusal("lmnn", tmp_path / "t.npz", "--target", "y")


def test_loads_neither_torch_nor_hydra():
    code = "import sys, metriclab.experiments.tabular.job; print({'torch', 'hydra'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
@pytest.mark.parametrize("method", [["lmnn"], ["adf", *SMALL]])
def test_the_output_replaces_only_an_earlier_one(table, tmp_path, method, name):
    output = tmp_path / name
    words = [
        "fit",
        method[0],
        str(table),
        *method[1:],
        "--target",
        "kind",
        "--apply",
        str(table),
        "-o",
        str(output),
    ]
    assert main(words) == main(words) == 0
    output.write_text('"predicted kind","checked"\n')
    assert main(words) == 2 and output.read_text() == '"predicted kind","checked"\n'
