"""Scores that a run was not asked for, from the embeddings that it stored."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from metriclab.data.samples import protocol_of
from metriclab.errors import InputError, unknown
from metriclab.evaluation import RERANK_SETTINGS, evaluate
from metriclab.reports.discovery import Run, score_keys
from metriclab.reports.inspection import stored_embeddings

_EXTRAS = {"map": "map", "mrr": "mrr", "nmi": "nmi", "knn_accuracy": "knn", "forest_accuracy": "forest"}
_TAR_AT_FAR = r"tar@far=(0\.\d+|\d(\.\d+)?e-\d+)"
_INHERITED_SETTINGS = ("metric", "probe_fraction", "seed")  # of the run's evaluator
_SUGGESTED = ("recall@1", "precision@1", "r_precision", "map@r", *_EXTRAS, "tar@far=0.001")


def with_scores(runs: Sequence[Run], metrics: Sequence[str]) -> list[Run]:
    """The runs, with those of `metrics` that they lack and whose embeddings can give."""
    stored = {key for run in runs for key in score_keys(run.scores)}
    for key in metrics:
        if key not in stored and not _settings([key]):
            raise unknown("score", key, {*stored, *_SUGGESTED})
    runs = [_rescored(run, [key for key in metrics if key not in run.scores]) for run in runs]
    for key in metrics:
        if runs and not any(key in run.scores for run in runs):
            raise InputError(
                f"No run has {key}, or stored embeddings that give it. Leave it out, or train with "
                "evaluator.ks, extras, fars or rerank set to ask for it."
            )
    return runs


def _settings(metrics: Sequence[str]) -> dict[str, Any]:
    """The evaluator's settings that give these scores."""
    metrics = [key.removeprefix("reranked_") for key in metrics]
    settings: dict[str, list[Any]] = {
        "ks": [int(found[2]) for key in metrics if (found := re.fullmatch(r"(recall|precision)@(\d+)", key))],
        "fars": [float(found[1]) for key in metrics if (found := re.fullmatch(_TAR_AT_FAR, key))],
        "extras": [_EXTRAS[key] for key in metrics if key in _EXTRAS],
    }
    return {name: values for name, values in settings.items() if values}


def _rescored(run: Run, missing: Sequence[str]) -> Run:
    settings = _settings(missing)
    # A distance of the user's own is code, which a report never runs.
    if not settings or run.config.get("distance") or not (sides := stored_embeddings(run)):
        return run
    queries, gallery = sides[0], sides[1] if len(sides) > 1 else None
    keys = _INHERITED_SETTINGS + RERANK_SETTINGS * any(key.startswith("reranked_") for key in missing)
    kept = {key: value for key, value in run.config["evaluator"].items() if key in keys}
    data: dict[str, Any] = protocol_of(queries, gallery) | {"gallery": gallery.vectors if gallery else None}
    scores = evaluate(queries.vectors, **data, **kept, **settings)
    if not math.isclose(scores["map@r"], run.scores["map@r"], abs_tol=1e-4):  # they were scored another way
        return run
    added = {key: scores[key] for key in missing if key in scores}
    return replace(run, metrics=run.metrics | {str(run.part): run.scores | added})
