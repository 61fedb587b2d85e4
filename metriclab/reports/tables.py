"""A comparison as terminal text, Markdown, LaTeX or CSV."""

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rich.cells import cell_len

from metriclab.reports.comparison import Comparison, Row, Table
from metriclab.reports.intervals import Estimate
from metriclab.reports.naming import RANKED_BY, metric_name
from metriclab.reports.side_by_side import SideBySide
from metriclab.spreadsheets import write_csv

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ or a rule, these would be read as its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
    }
)


@dataclass(frozen=True)
class _Grid:
    """A table whose cells and groups are in its format already."""

    title: str
    cells: list[list[str]]  # the headings first
    alignments: str  # l or r for each column
    trained: int  # rows, before those of the untrained models
    notes: list[str]
    groups: list[tuple[str, int]]  # after the first column: a heading above so many columns


def percent(estimate: Estimate, signed: bool = False) -> str:
    """Format an estimate in percent, with its margin if it has one."""
    mean = f"{100 * estimate.mean:{'+' * signed}.2f}".replace("-", "−")
    return mean if estimate.margin is None else f"{mean} ± {100 * estimate.margin:.2f}"


def score(row: Row | None, metric: str) -> str:
    """Format a row's mean score, or a dash if it has none."""
    return percent(row.estimate(metric)) if row and row.has(metric) else "–"


def legend(comparison: Comparison, differences: bool = True) -> str:
    """Explain the scores in a sentence, and with `differences` the "From best" column too."""
    seeds = [len(row.runs) for table in comparison.tables for row in table.rows]
    scores, difference = "Scores are in %", f'"From best" is the difference in {metric_name(RANKED_BY)}'
    if max(seeds, default=0) < 2:
        difference += ". To tell it from noise, train more seeds."
    else:
        scores += ": the mean over seeds ± its 95% interval"
        difference += ", paired by seed; it is within noise if its interval includes 0."
    return f"{scores}.{f' {difference}' * differences}" if seeds else ""


def as_text(comparison: Comparison) -> str:
    """Format a comparison for a terminal.

    Args:
        comparison: The result of `compare`.

    Returns:
        Aligned tables in percent, with their notes and the runs that were left out.
    """
    blocks = []
    for grid in _grids(comparison, _plain, "{}"):
        header, *rows = _aligned(grid)
        lines = ["  ".join(row).rstrip() for row in (header, *rows)]
        lines.insert(1, "-" * max(map(cell_len, lines)))
        blocks.append([_plain(grid.title), "", *lines])
        blocks.append([textwrap.fill(_plain(note), 100) for note in grid.notes])
    blocks += [textwrap.wrap(legend(comparison), 100), list(map(_plain, _left_out(comparison)))]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_markdown(comparison: Comparison) -> str:
    """Format a comparison as Markdown.

    Args:
        comparison: The result of `compare`.

    Returns:
        A heading and a pipe table for each table, with the best score of each column in bold.
    """
    blocks = []
    for grid in _grids(comparison, _markdown, "**{}**"):
        header, *rows = _aligned(grid)
        rule = [
            "-" * (cell_len(cell) - 1) + {"l": "-", "r": ":"}[alignment]
            for cell, alignment in zip(header, grid.alignments, strict=True)
        ]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        blocks += [f"### {_markdown(grid.title)}", "\n".join(lines), *map(_markdown, grid.notes)]
    blocks += [legend(comparison), "\n".join(f"- {_markdown(line)}" for line in _left_out(comparison))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(comparison: Comparison) -> str:
    """Format a comparison as LaTeX, for the booktabs and graphicx packages.

    Args:
        comparison: The result of `compare`.

    Returns:
        A `table` environment for each table, with the best score of each column in bold.
    """
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for grid in _grids(comparison, _latex, r"\textbf{{{}}}"):
        header, *rows = [" & ".join(row) + r" \\" for row in grid.cells]
        if grid.trained < len(rows):
            rows.insert(grid.trained, r"\midrule")
        caption = _latex(" ".join([f"{grid.title}.", legend(comparison, not grid.groups), *grid.notes]))
        lines += [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", r"\smallskip"),
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *(rf"\begin{{tabular}}{{{grid.alignments}}}", r"\toprule", *_spanning(grid.groups), header),
            *(r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
        ]
    return "\n".join([*lines, *(f"% {_latex(line)}" for line in _left_out(comparison))]) + "\n"


def write_spreadsheet(comparison: Comparison, path: Path) -> None:
    """One line for each row of every table, with every score as an unrounded fraction."""
    metrics = list(dict.fromkeys(key for table in comparison.tables for key in table.metrics))

    def line(table: Table, row: Row) -> list[object]:
        estimates = [row.estimate(key) if key in table.metrics and row.has(key) else None for key in metrics]
        pairs = [(each.mean, each.margin) if each else (None, None) for each in (*estimates, row.difference)]
        numbers = [number for pair in pairs for number in pair]
        return [table.data, table.fingerprint, table.part, row.name, len(row.runs), *numbers, row.verdict]

    columns = [f"{key}{suffix}" for key in (*metrics, "from_best") for suffix in ("", "_ci95")]
    lines = [line(table, row) for table in comparison.tables for row in table.rows]
    write_csv(path, ["data", "split", "part", "run", "seeds", *columns, "verdict"], lines)


def _grids(comparison: Comparison, escape: Callable[[str], str], bold: str) -> Iterator[_Grid]:
    """The data sets side by side, if there are several, and then each table. `bold` is a format string."""

    def scores(table: Table, row: Row | None) -> list[str]:
        marks = [bold if row and table.is_best(row, key) else "{}" for key in table.columns]
        return [mark.format(escape(score(row, key))) for mark, key in zip(marks, table.columns, strict=True)]

    def headings(table: Table) -> list[str]:
        return [escape(metric_name(key)) for key in table.columns]

    if wide := SideBySide.of(comparison):
        cells = [["Run", *(heading for table in wide.tables for heading in headings(table))]]
        cells += [
            [escape(name), *chain(*map(scores, wide.tables, rows))] for name, rows in wide.lines.items()
        ]
        groups = [(escape(table.heading), len(table.columns)) for table in wide.tables]
        yield _Grid(wide.title, cells, "l" + "r" * (len(cells[0]) - 1), wide.trained, wide.notes, groups)
    for table in comparison.tables:
        cells = [["Run", "Seeds", *headings(table), "From best", "Verdict"]]
        for row in table.rows:
            difference = escape(percent(row.difference, signed=True)) if row.difference else ""
            cells.append([escape(row.name), str(len(row.runs)), *scores(table, row), difference, row.verdict])
        trained = sum(not row.untrained for row in table.rows)
        yield _Grid(table.title, cells, f"l{'r' * (len(cells[0]) - 2)}l", trained, table.notes, [])


def _spanning(groups: list[tuple[str, int]]) -> list[str]:
    """LaTeX's lines for the headings above groups of columns."""
    cells, rules, first = [], [], 2
    for heading, count in groups:
        cells.append(rf"& \multicolumn{{{count}}}{{c}}{{{heading}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        first += count
    return [" ".join([*cells, r"\\"]), " ".join(rules)] if groups else []


def _aligned(grid: _Grid) -> list[list[str]]:
    """Cells padded to their column's width, with each ± under the one above. Headings name their group."""
    columns, groups = [], ["", *(f"{name} " for name, count in grid.groups for _ in range(count))]
    for index, alignment in enumerate(grid.alignments):
        heading, *column = [row[index] for row in grid.cells]
        if alignment == "r":
            halves = [cell.partition(" ") for cell in column]
            tail = max(len(space + margin) for _, space, margin in halves)
            column = [mean + (space + margin).ljust(tail) for mean, space, margin in halves]
        column = [groups[index] + heading if grid.groups else heading, *column]
        width = max(map(cell_len, column))
        padded = [(cell, " " * (width - cell_len(cell))) for cell in column]
        columns.append([cell + fill if alignment == "l" else fill + cell for cell, fill in padded])
    return [list(row) for row in zip(*columns, strict=True)]


def _left_out(comparison: Comparison) -> list[str]:
    return [
        f"{job.status.capitalize()}: {comparison.folders[job.path]}"
        + f" ({job.reason.rstrip('.')})" * bool(job.reason)
        for job in comparison.left_out
    ]


def _plain(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and most names have one.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _plain(text))


def _latex(text: str) -> str:
    return re.sub(r'"([^"]*)"', r"``\1''", _plain(text).translate(_LATEX))
