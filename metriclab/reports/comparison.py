"""From many runs to ranked tables: means over seeds, their intervals, and paired differences."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from metriclab.reports import naming
from metriclab.reports.discovery import LeftOut, Run, Scores, find_runs, score_keys, with_short_paths
from metriclab.reports.intervals import Estimate
from metriclab.reports.naming import RANKED_BY
from metriclab.reports.paths import relative, without_folders
from metriclab.reports.rescoring import with_scores

Item = TypeVar("Item")


@dataclass(frozen=True)
class Row:
    """One line of a table: runs that differ only in their seed, or the models that they started from.

    Attributes:
        name: The settings that set it apart from the other rows.
        runs: One run for each seed, each with its `path`, `seed` and `scores`.
        untrained: Whether the row shows the runs' starting models.
        difference: Its MAP@R minus the best row's, paired by seed where possible. None for the best row.
    """

    name: str
    runs: list[Run]
    untrained: bool = False
    difference: Estimate | None = None

    def values(self, metric: str) -> dict[int, float]:
        """List a score seed by seed.

        Args:
            metric: A score's key, such as "map@r".

        Returns:
            Each seed's score, as a fraction.

        Raises:
            KeyError: If a run lacks the score.
        """
        return {run.seed: self._scores(run)[metric] for run in self.runs}

    def has(self, metric: str) -> bool:
        """Return whether every run of the row has the score `metric`."""
        return all(metric in self._scores(run) for run in self.runs)

    def estimate(self, metric: str) -> Estimate:
        """Average a score over the seeds.

        Args:
            metric: A score's key, such as "map@r".

        Returns:
            The `mean`, and the `margin` of its 95% interval, which is None for a single result.

        Raises:
            KeyError: If a run lacks the score.
        """
        values = list(self.values(metric).values())
        # Pretrained weights give one result whatever the seed, which is no sample to draw an interval from.
        return Estimate.of(values[:1] if self.untrained and len(set(values)) == 1 else values)

    @property
    def verdict(self) -> str:
        """How it compares with the best row: "best", "worse", "better", "within noise" or "too few seeds"."""
        if self.difference is None:
            return "best"
        return "too few seeds" if self.difference.margin is None else self.difference.verdict

    def _scores(self, run: Run) -> Scores:
        return run.metrics["baseline"] if self.untrained else run.scores


@dataclass(frozen=True)
class Table:
    """Rows that were all scored on the same part of the same split.

    Attributes:
        data: The data set's name.
        part: "test", or "val" for runs without test scores.
        fingerprint: The digest that identifies the split.
        title: The line above the table.
        heading: A shorter title, for use beside other tables.
        metrics: The scores asked for, or else all that every run has.
        columns: The scores asked for, or else the first Recall@K and MAP@R.
        rows: The best by MAP@R first, and the untrained models last.
        notes: Sentences to print under the table.
    """

    data: str
    part: str
    fingerprint: str
    title: str
    heading: str
    metrics: list[str]
    columns: list[str]
    rows: list[Row]
    notes: list[str]

    def is_best(self, row: Row, metric: str) -> bool:
        """Return whether `row` has the highest mean `metric`, as rounded for display, of two or more rows."""
        means = [round(each.estimate(metric).mean, 4) for each in self.rows if each.has(metric)]
        return len(means) > 1 and row.has(metric) and round(row.estimate(metric).mean, 4) == max(means)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        tables: One `Table` for each split and part that runs were scored on.
        left_out: The jobs and runs that have no row, each with its `path`, `status` and `reason`.
        folders: The name to show for each run's folder, relative to the others.
        swept: The settings that sweeps were asked to vary.
    """

    tables: list[Table]
    left_out: list[LeftOut]
    folders: dict[Path, str]
    swept: list[str]


def compare(paths: Sequence[Path], metrics: Sequence[str] = ()) -> Comparison:
    """Rank runs by MAP@R, with means and 95% intervals over their seeds.

    Args:
        paths: Folders of runs, sweeps or studies. They are searched at any depth.
        metrics: The scores to show, such as "recall@10". Those that a run lacks are computed from its stored
            embeddings. The default shows the first Recall@K and MAP@R.

    Returns:
        The `Comparison`. Runs whose data or splits differ are in different tables.

    Raises:
        InputError: If a path holds no run, or no run has or can give one of `metrics`.
    """
    found = find_runs(paths)
    runs: dict[Hashable, Run] = {}
    full = {each.path: os.path.abspath(each.path) for each in found.runs}  # noqa: PTH100 (links stay)
    full |= {job.path: os.path.abspath(job.path) for job in found.left_out}  # noqa: PTH100
    names = relative(full.values())
    folders = {path: names[name] for path, name in full.items()}
    left_out = [
        replace(job, reason=without_folders(job.reason.replace(f"{job.path}{os.sep}", "")))
        for job in found.left_out
    ]
    for run in with_short_paths(found.runs):
        if run.part is None:
            left_out.append(LeftOut(run.path, "unscored", "it has neither validation nor test scores"))
        elif (first := runs.setdefault((run.scored_on, _settings_of(run), run.seed), run)) is not run:
            left_out.append(
                LeftOut(run.path, "repeated", f"the same settings and seed as {folders[first.path]}")
            )

    scored = with_scores(list(runs.values()), metrics)
    tables = [_table(group, found.swept, metrics) for group in _grouped(scored, lambda run: run.scored_on)]
    uses = Counter(table.data for table in tables)
    for index, table in enumerate(tables):
        if uses[table.data] > 1:
            same_name = [other.rows[0].runs[0] for other in tables if other.data == table.data]
            marks = naming.split_marks(table.rows[0].runs[0], same_name)
            tables[index] = replace(
                table, title=f"{table.title} ({marks})", heading=f"{table.data} ({marks})"
            )
    return Comparison(tables, left_out, folders, found.swept)


def caveats(run: Run) -> list[str]:
    """Why the run's scores may promise too much."""
    if run.part == "val":
        return ["There are no test scores. Validation chose the checkpoint, so its scores flatter it."]
    if run.metrics.get("test_classes_seen"):
        return ["Test classes were seen in training, so these scores say nothing about new classes."]
    return []


def _table(runs: list[Run], swept: Sequence[str], requested: Sequence[str]) -> Table:
    first, part = runs[0], str(runs[0].part)
    methods = [sorted(group, key=lambda run: run.seed) for group in _grouped(runs, _settings_of)]
    names, others = naming.row_names([group[0] for group in methods], swept)
    rows = _ranked(Row(name, group) for name, group in zip(names, methods, strict=True))
    rows += _ranked(_baselines([run for run in runs if run.metrics["baseline"]]))
    rows[1:] = [replace(row, difference=_difference(row, rows[0])) for row in rows[1:]]

    others = [key for key in others if key != "code"]
    notes = [f"The rows also differ in {', '.join(others)}."] if others else []
    if any(naming.varying(group, ["code"]) for group in _grouped(runs, _classes_of)):
        notes.append("The code differs: runs from before and after an edit to it stand in separate rows.")
    unimproved: dict[str, list[str]] = {}
    for row in rows:
        if not row.untrained and (count := sum(run.metrics.get("kept") == "baseline" for run in row.runs)):
            seeds = f"{row.name} ({count} of {len(row.runs)} seeds)"
            unimproved.setdefault(naming.baseline_name(row.runs[0]), []).append(seeds)
    for name, where in unimproved.items():
        notes.append(f"The {name} model won on validation, and was kept, in: {'; '.join(where)}.")
    if lacking := [naming.metric_name(key) for key in requested if not all(row.has(key) for row in rows)]:
        notes.append(
            f"A dash stands where {', '.join(lacking)} was not scored, and no stored embeddings give it."
        )
    notes += caveats(first)

    data = naming.data_name(first)
    title = f"{data}: {naming.PARTS[part]} scores on {naming.part_size(first, part)}"
    metrics = [key for key in score_keys(first.scores) if all(key in run.scores for run in runs)]
    metrics, columns = list(requested or metrics), list(requested or naming.headline_metrics(metrics))
    return Table(data, part, first.record["fingerprint"], title, data, metrics, columns, rows, notes)


def _baselines(runs: list[Run]) -> list[Row]:
    keys = naming.baseline_keys(runs)
    models = _grouped(runs, lambda run: repr([run.settings.get(key) for key in keys]))
    names = naming.baseline_names([group[0] for group in models])
    seeds = [sorted({run.seed: run for run in group}.items()) for group in models]
    return [Row(name, [run for _, run in its], True) for name, its in zip(names, seeds, strict=True)]


def _difference(row: Row, best: Row) -> Estimate:
    """Seed by seed, since runs with one seed share their starting weights and their batches."""
    ours, theirs = row.values(RANKED_BY), best.values(RANKED_BY)
    paired = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if len(paired) > 1:
        return Estimate.of(paired)
    return Estimate(row.estimate(RANKED_BY).mean - best.estimate(RANKED_BY).mean, None)


def _ranked(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.estimate(RANKED_BY).mean)


def _classes_of(run: Run) -> Hashable:
    return frozenset(str(value) for key, value in run.settings.items() if key.endswith("._target_"))


def _settings_of(run: Run) -> Hashable:
    return repr(sorted((key, value) for key, value in run.settings.items() if value is not None))


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
