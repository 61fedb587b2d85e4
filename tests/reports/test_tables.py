import csv
import subprocess
import sys
from html import escape

import pytest
from markdown_it import MarkdownIt

from metriclab.reports.comparison import compare
from metriclab.reports.tables import as_latex, as_markdown, as_text, write_spreadsheet
from tests.reports.fake_runs import scored_run, seeded_runs, write_sweep


@pytest.fixture
def comparison(tmp_path):
    seeded_runs(tmp_path / "a", [0.3, 0.32, 0.34], loss="weighted_triplet")
    seeded_runs(tmp_path / "b", [0.29, 0.33, 0.31], loss="lmnn")
    write_sweep(tmp_path, ("c", "failed", "The loss\nis NaN.", []))
    return compare([tmp_path])


def named(tmp_path, name):
    scored_run(tmp_path / "run", 0.3, loss=name, settings={"data.root": name})
    write_sweep(tmp_path, ("job", "failed", name, []))
    return compare([tmp_path])


def test_text(comparison, tmp_path):
    lines = as_text(comparison).splitlines()
    assert lines[0] == "shop: test scores on 40 images in 4 classes"
    assert [lines[2], *lines[4:7]] == [
        "Run                    Seeds      Recall@1         MAP@R      From best  Verdict",
        "loss=weighted_triplet      3  57.00 ± 4.97  32.00 ± 4.97                 best",
        "loss=lmnn                  3  56.00 ± 4.97  31.00 ± 4.97   −1.00 ± 4.97  within noise",
        "untrained                  3  35.00         10.00         −22.00 ± 4.97  worse",
    ]
    assert lines[-1] == "Failed: c (The loss is NaN)"


def test_text_holds_nothing_that_a_terminal_would_obey(tmp_path):
    assert "\x1b" not in as_text(named(tmp_path, "a\x1b[2Jb"))


def test_markdown_renders_as_a_table(comparison):
    page = MarkdownIt().enable("table").render(as_markdown(comparison))
    assert page.count("<tr>") == 4
    assert "<td>loss=weighted_triplet</td>" in page
    assert "><strong>32.00 ± 4.97</strong></td>" in page and ">31.00 ± 4.97</td>" in page


@pytest.mark.parametrize(
    "name", ["a|b", "<img src=x>", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "a\\|b &amp; #"]
)
def test_names_stay_text_in_markdown(tmp_path, name):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(named(tmp_path, name)))
    assert page.count(escape(name)) == 3  # the title, the row, and the failed job's reason


def test_latex(comparison):
    row = r"loss=weighted\_triplet & 3 & \textbf{57.00 $\pm$ 4.97} & \textbf{32.00 $\pm$ 4.97} &  & best \\"
    assert row in as_latex(comparison).splitlines()
    assert as_latex(comparison).isascii()


def test_names_stay_text_in_latex(tmp_path):
    text = as_latex(named(tmp_path, "\\input{x} 5% a&b $c^2$ #~\n[d]"))
    plain = r"\textbackslash{}input\{x\} 5\% a\&b \$c\textasciicircum{}2\$ \#\textasciitilde{} {[}d{]}"
    assert text.count(plain) == 3


def read_back(comparison, path):
    write_spreadsheet(comparison, path)
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_spreadsheet_holds_unrounded_fractions(comparison, tmp_path):
    best, second, untrained = read_back(comparison, tmp_path / "table.csv")
    assert (best["run"], best["seeds"], best["from_best"]) == ("loss=weighted_triplet", "3", "")
    numbers = [float(second[key]) for key in ("map@r", "map@r_ci95", "r_precision", "from_best")]
    assert numbers == pytest.approx([0.31, 0.0496828, 0.41, -0.01], rel=1e-5)
    assert (untrained["map@r_ci95"], second["verdict"]) == ("", "within noise")


def test_names_stay_text_in_spreadsheets(tmp_path):
    assert read_back(named(tmp_path, "=1+1"), tmp_path / "table.csv")[0]["data"] == "'=1+1"


def test_what_training_imports_is_light():
    code = (
        "import sys, metriclab.reports.pictures, metriclab.reports.tables\n"
        "print(*{'torch', 'matplotlib', 'jinja2', 'sklearn'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""
