import csv

import numpy as np

from metriclab.spreadsheets import write_csv


def test_formulas_become_text_and_everything_else_is_kept(tmp_path):
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\t1", "＝1"]
    kept = ["007", "-5", "+1e3", "a=b", 'Vögel, "neu"\nzwei', "", -0.5, np.float32(0.25)]
    path = tmp_path / "new" / "table.csv"
    write_csv(path, ["=name", "blank"], [[cell, None] for cell in formulas + kept])
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=name", "blank"]] + [[f"'{c}", ""] for c in formulas] + [[str(c), ""] for c in kept]
