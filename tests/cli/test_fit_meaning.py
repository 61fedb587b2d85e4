"""A table as people save it gives the clean table's result, or a refusal that names the cause."""

import json

import numpy as np
import pandas as pd
import pytest

from metriclab.cli.main import main

ROWS = 120
rng = np.random.default_rng(0)
y = np.arange(ROWS) // 40
CLEAN = pd.DataFrame(
    {
        "weight": (2 * y + rng.normal(size=ROWS) - 1).round(1),
        "noise": rng.normal(size=ROWS).round(2),
        "colour": rng.choice(["red", "blue"], ROWS),
        "y": y,
    }
)


@pytest.fixture
def fit(tmp_path, capsys):
    """The scores, or None after a refusal, and what was said on standard error."""

    def call(train, *flags, test=None, method="adf"):
        train.to_csv(tmp_path / "train.csv", index=False)
        if test is not None:
            test.to_csv(tmp_path / "test.csv", index=False)
            flags = (*flags, "--test", str(tmp_path / "test.csv"))
        small = "max_iter=10" if method == "lmnn" else "n_estimators=10"
        code = main(
            ["fit", method, str(tmp_path / "train.csv"), "--target=y", "--json", "--set", small, *flags]
        )
        out, err = capsys.readouterr()
        assert code == (0 if out else 2)
        return json.loads(out or "null"), err

    return call


def with_cells(column, rows, value):
    table = CLEAN.astype({column: object})
    table.loc[rows, column] = value
    return table


@pytest.mark.parametrize(
    "name", ["Unnamed: 0", "Unnamed: 0.1", "index", "ID", "order_id", "PassengerId", "#"]
)
def test_an_id_is_left_out(fit, name):
    result, said = fit(CLEAN.assign(**{name: 3 * np.arange(ROWS) + 1000}))
    assert result == fit(CLEAN)[0]
    assert f"'{name}' numbers the rows" in said


@pytest.mark.parametrize("cells", [[f"P{i // 2 * 2 if i < 4 else i}" for i in range(ROWS)], "", "NA", "ok"])
def test_a_column_that_says_nothing_is_left_out(fit, cells):
    assert fit(CLEAN.assign(extra=cells))[0] == fit(CLEAN)[0]


@pytest.mark.parametrize(
    "column",
    [{"nr": np.arange(ROWS) ** 3}, {"nr": np.arange(ROWS) * 7 % ROWS}, {"shop_id": np.arange(ROWS) // 4}],
)
def test_what_may_be_an_id_is_the_users_choice(fit, column):
    (name,) = column
    assert f"--ignore '{name}' if it is one" in fit(CLEAN.assign(**column))[1]
    assert fit(CLEAN.assign(**column), "--keep", name)[0]


@pytest.mark.parametrize(
    "spell",
    [
        "{} kg".format,
        "{}%".format,
        "${}".format,
        "{}°C".format,
        "{} m2".format,
        "EUR {}".format,
        lambda value: f"{value} €".replace(".", ","),
        lambda value: f"(${-value})" if value < 0 else f"${abs(value)}",
        lambda value: f"-£{-value}" if value < 0 else f"£{abs(value)}",
    ],
)
def test_units_are_taken_off(fit, spell):
    table = CLEAN.assign(weight=CLEAN.weight.map(spell))
    assert fit(table, method="lmnn")[0] == fit(CLEAN, method="lmnn")[0]


def test_units_must_agree(fit):
    kilos, grams = (CLEAN.assign(weight=CLEAN.weight.map(f"{{}} {unit}".format)) for unit in ("kg", "g"))
    assert "differs in unit" in fit(kilos, test=grams)[1]
    assert "line 102: weight" in fit(pd.concat([kilos[:100], grams[100:]]))[1]


@pytest.mark.parametrize("word", ["NA", "n/a", "?", "-", "null", "#N/A", "not weighed"])
def test_mostly_missing_numbers_do_not_become_categories(fit, word):
    result, said = fit(with_cells("weight", np.arange(ROWS) % 5 > 0, word))
    assert result is None
    assert "line 3: weight" in said


def test_a_missing_label_is_no_class(fit):
    table = with_cells("y", [3, 50], "NA")
    assert "line 5: y 'NA' is a missing label" in fit(table)[1]
    assert fit(table, "--text", "y")[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0 1 2", "0.0 1.0 2.0"),
        ("00 01 02", "0 1 2"),
        ("ant bee cat", "Ant BEE Cat"),
        ("0 1 2", "False True 2"),
    ],
)
def test_categories_may_be_spelled_differently_and_labels_may_not(fit, first, second):
    train, test = (CLEAN.assign(y=np.array(names.split())[y]) for names in (first, second))
    assert "Spell the labels alike" in fit(train, test=test)[1]
    train, test = (CLEAN.assign(colour=table.y) for table in (train, test))
    assert fit(train, "--text=colour", test=test) == fit(train, "--text=colour", test=train)


def test_two_spellings_in_one_table_are_one_class(fit):
    assert fit(with_cells("y", [41, 45, 50], "1.0"))[0] == fit(CLEAN)[0]


def test_labels_of_another_type_in_an_npz_file(tmp_path, capsys):
    for name, labels in {"a": y, "b": y.astype(float)}.items():
        np.savez(tmp_path / name, x=np.c_[y, y] + CLEAN[["noise"]].to_numpy() / 100, y=labels)
    assert main(["fit", "lmnn", f"{tmp_path}/a.npz", "--target=y", f"--test={tmp_path}/b.npz", "--json"]) == 2
    assert "Spell the labels alike" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "rows", "scored"),
    [("y", 1, True), ("y", 9, False), ("colour", 9, True), ("colour", 60, False)],
)
def test_new_values_are_named_and_many_are_refused(fit, column, rows, scored):
    result, said = fit(CLEAN, test=with_cells(column, np.arange(rows), "pink"))
    assert bool(result) == scored
    assert f"{rows} of the {ROWS} rows" in said
    assert "'pink'" in said


def test_an_outlier_does_not_flatten_a_standardized_column(fit):
    clean = fit(CLEAN, "--standardize", test=CLEAN, method="lmnn")[0]
    result, said = fit(with_cells("weight", [7], 1e9), "--standardize", test=CLEAN, method="lmnn")
    assert result == pytest.approx(clean, abs=0.03)
    assert "line 9" in said


def test_an_outlying_target_is_refused(fit):
    assert "line 9: the target -9999" in fit(with_cells("y", [7], -9999), method="arf")[1]


@pytest.mark.parametrize("counter", [np.r_[0, np.arange(ROWS - 1)], 1.7e9 + 60.5 * np.arange(ROWS)])
def test_a_counter_with_a_slip_or_a_timestamp_is_not_learned_from(fit, counter):
    scores, said = fit(CLEAN.assign(entry=counter))
    assert scores is None and "--ignore 'entry'" in said


def test_dates_are_left_out_and_a_flag_is_no_id(fit):
    scores, said = fit(CLEAN.assign(day=pd.date_range("2020-01-01", periods=ROWS // 4).repeat(4)))
    assert scores == fit(CLEAN)[0] and "'day' has dates" in said
    assert fit(CLEAN.assign(has_id=np.arange(ROWS) % 2))[0]


def test_a_repeated_row_does_not_find_itself_unless_rows_repeat_by_chance(fit):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(ROWS, 3))).assign(y=y)
    scores, said = fit(pd.concat([noise] * 4))
    assert scores["error"] > 0.5 and "Repeated rows: 360" in said
    scores, said = fit(pd.DataFrame({"size": np.arange(ROWS) // 4, "y": np.arange(ROWS) // 4 % 2}))
    assert scores["error"] < 0.2 and not said
