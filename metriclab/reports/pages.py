"""The two HTML pages. Each is one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from metriclab.errors import InputError
from metriclab.reports import colours, inspection, naming, plots, tables
from metriclab.reports.comparison import Comparison, Table, caveats
from metriclab.reports.discovery import Run, score_keys, with_short_paths
from metriclab.reports.naming import RANKED_BY
from metriclab.reports.paths import shortened
from metriclab.reports.pictures import read_pictures
from metriclab.reports.rescoring import with_scores
from metriclab.reports.side_by_side import SideBySide
from metriclab.runs.folder import RunFolder

_CONFUSIONS = 10


def run_page(path: Path, metrics: Sequence[str] = ()) -> str:
    """Render one run's report. Whatever the run does not hold, or not yet, is left out.

    Args:
        path: The run's folder.
        metrics: The scores at the top of the page. Those that the run lacks are computed from its stored
            embeddings. The default is the first Recall@K, MAP@R and R-precision.

    Returns:
        An HTML page with no script and nothing to fetch.

    Raises:
        InputError: If the folder is not a run, one of its files is damaged, or a score cannot be computed.
    """
    run, folder = with_short_paths([Run.read(path)])[0], RunFolder(path)
    shown: dict[str, Any] = {"finished": folder.finished, "pictures": read_pictures(folder), "inside": None}
    if naming.recall_ks(run.scores):
        shown["recall"] = plots.recall(
            run.scores, run.metrics["baseline"], naming.baseline_name(run).capitalize()
        )
    if stored := inspection.stored_task(run):
        task, paths = stored
        confusions, ranked = inspection.confusions(task, _CONFUSIONS)
        shown["inside"] = {
            "similarities": plots.similarities(*inspection.pair_similarities(task)),
            "mapped": inspection.embedding_map(task, paths, len(colours.CLASSES)),
            "classes": len(np.unique(task.gallery_labels)),
            "confusions": confusions,
            "ranked": ranked,
        }
    run = with_scores([run], metrics)[0] if run.part else run
    shown["headline"] = metrics or [*naming.headline_metrics(run.scores), "r_precision"]
    return _render("run.html", run=run, name=path.resolve().name, **shown, **_curves(run, folder))


def comparison_page(comparison: Comparison) -> str:
    """Render a comparison's report.

    Args:
        comparison: The result of `compare`.

    Returns:
        An HTML page with no script and nothing to fetch.
    """
    return _render("comparison.html", comparison=comparison, wide=SideBySide.of(comparison), span=_span)


def _curves(run: Run, folder: RunFolder) -> dict[str, Any]:
    try:
        rows = folder.curves() if folder.curves_file.is_file() else []
        series: dict[str, plots.Series] = {}
        for row in rows:
            for name, value in row.items():
                steps, values = series.setdefault(name, ([], []))
                steps.append(row["step"])
                values.append(value)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder.curves_file} is damaged. Delete it for a report without it.") from error
    keys = naming.headline_metrics([name.removeprefix("val/") for name in series])
    scores = {naming.metric_name(key): series[f"val/{key}"] for key in keys if f"val/{key}" in series}
    training = {name.removeprefix("train/"): its for name, its in series.items() if name.startswith("train/")}
    loss = training.pop("loss", None)
    return {
        "last_step": int(rows[-1]["step"]) if rows else 0,
        "validation": scores and plots.validation(scores, run.metrics["step"]),
        "loss": loss and plots.curve(loss),
        "curves": {name: plots.small_curve(its) for name, its in training.items()},
    }


def _span(table: Table) -> tuple[float, float]:
    """The scores at the ends of a table's strips. An untrained model far below would squeeze the rest."""
    values: list[float] = []
    for row in table.rows:
        if not row.untrained:
            estimate = row.estimate(RANKED_BY)
            values += row.values(RANKED_BY).values()
            values += [estimate.mean + side * (estimate.margin or 0) for side in (-1, 1)]
    room = max(values) - min(values) + 0.01
    near = [row.estimate(RANKED_BY).mean for row in table.rows]
    values += [value for value in near if min(values) - room < value < max(values) + room]
    return max(min(values) - 0.002, 0), min(max(values) + 0.002, 1)


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("metriclab.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        colours=colours,
        naming=naming,
        tables=tables,
        caveats=caveats,
        score_keys=score_keys,
        median=np.median,
        RANKED_BY=RANKED_BY,
    )
    environment.filters.update(
        percent=lambda value: f"{100 * value:.1f}",
        points=lambda value: f"{100 * value:+.1f}".replace("-", "−"),
        shortened=shortened,
        commas="{:,}".format,
        metric=naming.metric_name,
    )
    return environment.get_template(template).render(values)
