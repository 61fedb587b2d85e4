"""A comparison as terminal text, Markdown, LaTeX or CSV."""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from rich.cells import cell_len

from metriclab.reports.comparison import RANKED_BY, Comparison, Estimate, Row, Table
from metriclab.reports.naming import metric_name, recall_ks
from metriclab.spreadsheets import write_csv

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after \\ or a rule, these would be read as its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "−": "$-$",
    }
)


def percent(estimate: Estimate, signed: bool = False) -> str:
    mean = f"{100 * estimate.mean:{'+' * signed}.2f}".replace("-", "−")
    return mean if estimate.margin is None else f"{mean} ± {100 * estimate.margin:.2f}"


def headline_metrics(keys: Iterable[str]) -> list[str]:
    return [*(f"recall@{k}" for k in recall_ks(keys)[:1]), RANKED_BY]


def legend(comparison: Comparison) -> str:
    seeds = [len(row.runs) for table in comparison.tables for row in table.rows]
    difference = f'"From best" is the difference in {metric_name(RANKED_BY)}'
    if max(seeds, default=0) < 2:
        return f"Scores are in %. {difference}. To tell it from noise, train more seeds." if seeds else ""
    return (
        f"Scores are in %: the mean over seeds ± its 95% interval. {difference}, paired by seed; "
        "it is within noise if its interval includes 0."
    )


def as_text(comparison: Comparison) -> str:
    blocks = []
    for table in comparison.tables:
        header, *rows = _aligned([[_plain(cell) for cell in row] for row in _cells(table)])
        lines = ["  ".join(row).rstrip() for row in (header, *rows)]
        lines.insert(1, "-" * max(map(cell_len, lines)))
        blocks.append([_plain(table.title), "", *lines])
        blocks.append([textwrap.fill(_plain(note), 100) for note in table.notes])
    blocks += [textwrap.wrap(legend(comparison), 100), list(map(_plain, _left_out(comparison)))]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_markdown(comparison: Comparison) -> str:
    blocks = []
    for table in comparison.tables:
        header, *rows = _aligned([[_markdown(cell) for cell in row] for row in _cells(table)])
        rule = ["-" * cell_len(cell) for cell in header]
        rule[1:-1] = [f"{dashes[1:]}:" for dashes in rule[1:-1]]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        blocks += [f"### {_markdown(table.title)}", "\n".join(lines), *map(_markdown, table.notes)]
    blocks += [legend(comparison), "\n".join(f"- {_markdown(line)}" for line in _left_out(comparison))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(comparison: Comparison) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in comparison.tables:
        cells = _cells(table)
        header, *rows = [" & ".join(map(_latex, row)) + r" \\" for row in cells]
        trained = sum(not row.untrained for row in table.rows)
        if trained < len(rows):
            rows.insert(trained, r"\midrule")
        caption = _latex(" ".join([f"{table.title}.", legend(comparison), *table.notes]))
        lines += [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", r"\smallskip"),
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 2)}l}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
        ]
    return "\n".join([*lines, *(f"% {_latex(line)}" for line in _left_out(comparison))]) + "\n"


def write_spreadsheet(comparison: Comparison, path: Path) -> None:
    """One line for each row of every table, with every score as an unrounded fraction."""
    metrics = list(dict.fromkeys(key for table in comparison.tables for key in table.metrics))

    def line(table: Table, row: Row) -> list[object]:
        estimates = [row.estimate(key) if key in table.metrics else None for key in metrics]
        pairs = [(each.mean, each.margin) if each else (None, None) for each in (*estimates, row.difference)]
        numbers = [number for pair in pairs for number in pair]
        return [table.data, table.fingerprint, table.part, row.name, len(row.runs), *numbers, row.verdict]

    columns = [f"{key}{suffix}" for key in (*metrics, "from_best") for suffix in ("", "_ci95")]
    lines = [line(table, row) for table in comparison.tables for row in table.rows]
    write_csv(path, ["data", "split", "part", "run", "seeds", *columns, "verdict"], lines)


def _cells(table: Table) -> list[list[str]]:
    metrics = headline_metrics(table.metrics)
    cells = [["Run", "Seeds", *map(metric_name, metrics), "From best", "Verdict"]]
    for row in table.rows:
        scores = [percent(row.estimate(key)) for key in metrics]
        difference = percent(row.difference, signed=True) if row.difference else ""
        cells.append([row.name, str(len(row.runs)), *scores, difference, row.verdict])
    return cells


def _aligned(cells: list[list[str]]) -> list[list[str]]:
    """Cells padded to their column's width, with each ± under the one above."""
    columns = []
    for index, (heading, *column) in enumerate(zip(*cells, strict=True)):
        words = index in (0, len(cells[0]) - 1)
        if not words:
            halves = [cell.partition(" ") for cell in column]
            tail = max(len(space + margin) for _, space, margin in halves)
            column = [mean + (space + margin).ljust(tail) for mean, space, margin in halves]
        width = max(map(cell_len, [heading, *column]))
        padded = [(cell, " " * (width - cell_len(cell))) for cell in (heading, *column)]
        columns.append([cell + fill if words else fill + cell for cell, fill in padded])
    return [list(row) for row in zip(*columns, strict=True)]


def _left_out(comparison: Comparison) -> list[str]:
    return [
        f"{job.status.capitalize()}: {comparison.folders[job.path]}"
        + f" ({job.reason.rstrip('.')})" * bool(job.reason)
        for job in comparison.left_out
    ]


def _plain(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey."""
    return "".join(sign if sign.isprintable() else " " for sign in text)


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and most names have one.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _plain(text))


def _latex(text: str) -> str:
    return re.sub(r'"([^"]*)"', r"``\1''", _plain(text).translate(_LATEX))
