"""One table for several data sets: a line for each method, and a group of columns for each data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from metriclab.reports import naming
from metriclab.reports.comparison import Comparison, Row, Table, caveats


@dataclass(frozen=True)
class SideBySide:
    """Several data sets' tables, joined on the names of their methods."""

    title: str
    tables: list[Table]
    lines: dict[str, list[Row | None]]  # by name: its row in each table. The untrained models come last
    trained: int  # how many of the lines
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison) -> Self | None:
        """None for a single table. Validation scores never stand beside test scores."""
        tables = [table for table in comparison.tables if table.part == "test"] or comparison.tables
        if len(tables) < 2:
            return None
        trained, untrained = (
            [
                (index, row)
                for index, table in enumerate(tables)
                for row in table.rows
                if row.untrained == kind
            ]
            for kind in (False, True)
        )
        methods = naming.row_names([row.runs[0] for _, row in trained], comparison.swept)[0]
        names = methods + naming.baseline_names([row.runs[0] for _, row in untrained])
        lines: dict[str, list[Row | None]] = {name: [None] * len(tables) for name in names}
        for name, (index, row) in zip(names, trained + untrained, strict=True):
            lines[name][index] = row

        seeds = sorted({len(row.runs) for _, row in trained})
        notes = [f"Seeds for each score: {seeds[0]}{f' to {seeds[-1]}' * (len(seeds) > 1)}."]
        if differing := _differing([lines[name] for name in methods]):
            notes.append(f"Between the data sets, a row differs in {', '.join(differing)}.")
        notes += [f"{table.heading}: {note}" for table in tables for note in caveats(table.rows[0].runs[0])]
        title = f"Side by side: {naming.PARTS[tables[0].part]} scores on {len(tables)} data sets"
        return cls(title, tables, lines, len(set(methods)), notes)


def _differing(lines: Sequence[Sequence[Row | None]]) -> list[str]:
    """The settings that all runs of a line have, and with different values."""
    keys = []
    for line in lines:
        runs = [row.runs[0] for row in line if row]
        shared = set.intersection(*(set(run.settings) for run in runs))
        keys += [key for key in naming.varying(runs) if key in shared and "._" not in key]
    return list(dict.fromkeys(keys))
