"""Fit LMNN or an alternating forest to a table, and score it on held-out rows beside its plain baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from metriclab.errors import InputError
from metriclab.estimators import LMNN, AlternatingDecisionForest, AlternatingRegressionForest
from metriclab.estimators.outliers import outlying_rows, outlying_targets
from metriclab.experiments.tabular.column_types import quoted, spelled_as
from metriclab.experiments.tabular.csv_reader import CsvReader
from metriclab.experiments.tabular.npz_reader import NpzReader
from metriclab.experiments.tabular.rows import Columns, Rows
from metriclab.outputs import Kind, output_file
from metriclab.paths import is_npz
from metriclab.range_checks import require_choice, require_count
from metriclab.spreadsheets import write_csv
from metriclab.storage import atomic_write

ESTIMATORS = {"lmnn": LMNN, "adf": AlternatingDecisionForest, "arf": AlternatingRegressionForest}
LEAST_ROWS = 8
_PREDICTIONS = Kind(
    "a file from `metriclab fit`",
    rb'\A(predictions( embeddings)?\Z|"lmnn0","(lmnn1"|predicted )|("predicted ([^"]|"")*",?)+\r\n)',
)


@dataclass(frozen=True)
class FitJob:
    """`test` replaces the `holdout` fraction. Results for the table `apply` are written to `output`."""

    method: str
    table: Path
    columns: Columns
    settings: Mapping[str, object] = field(default_factory=dict)
    standardize: bool = False
    holdout: float = 0.25
    seed: int = 0
    test: Path | None = None
    apply: Path | None = None
    output: Path | None = None

    def __post_init__(self) -> None:
        require_choice("method", self.method, ESTIMATORS)
        known = ESTIMATORS[self.method]().get_params()
        for name in self.settings:
            if name == "random_state":
                raise InputError("random_state follows --seed. Set that instead.")
            require_choice(f"{self.method} setting", name, known.keys() - {"random_state"})
        if len(self.columns.targets) > 1 and not self.regression:
            raise InputError(f"{self.method} predicts one column. Give --target once.")
        if not 0 < self.holdout < 1:
            raise InputError(f"--holdout must lie between 0 and 1, not {self.holdout}.")
        require_count("--seed", self.seed, 0, 2**32 - 1)
        if (self.apply is None) != (self.output is None):
            raise InputError("--apply and -o go together: the table to read, and the file to write.")
        others = [path for path in (self.test, self.apply) if path]
        for path in others:
            if is_npz(path) != is_npz(self.table):
                raise InputError(f"{path} and {self.table} must both be CSV or both be .npz. Convert one.")
        if self.output:
            output_file(self.output, _PREDICTIONS, (self.table, *others))

    @property
    def regression(self) -> bool:
        return self.method == "arf"


@dataclass(frozen=True)
class FitResult:
    """The held-out errors of a model and its baseline, and the numbers of rows fitted and scored."""

    metric: str
    error: float
    baseline_error: float
    baseline: str
    trained: int
    tested: int
    notes: Sequence[str]


def fit_table(job: FitJob) -> FitResult:
    reader = (NpzReader if is_npz(job.table) else CsvReader)(job.table, job.columns, job.regression)
    _check_rows(job, reader.rows)
    train, test = (reader.rows, reader.read(job.test)) if job.test else _split(job, reader.rows, reader.notes)
    if job.test and job.regression:
        _check_targets(job.test, test)
    elif job.test:
        reader.notes += _check_labels(job, train, test)
    fresh = reader.read_features(job.apply) if job.apply else None

    model, baseline, baseline_name = _build(job)
    error, baseline_error = (_error(job, _fit(each, train), test) for each in (model, baseline))
    if job.method == "lmnn" and len(far := train.positions[model["lmnn"].outliers_].tolist()):
        reader.notes.append(f"The metric is learned without the outliers at {_rows_at(job.table, far)}.")
    if job.output and fresh is not None:
        final = model if job.test else _fit(model, reader.rows)
        _write(job, output_file(job.output, _PREDICTIONS), final, fresh)
    metric = "rmse" if job.regression else "error_rate"
    return FitResult(metric, error, baseline_error, baseline_name, len(train), len(test), reader.notes)


def _check_rows(job: FitJob, rows: Rows) -> None:
    count, name = len(rows), job.columns.targets[0]
    if count < LEAST_ROWS:
        raise InputError(f"{job.table} has {count} rows, and fitting needs at least {LEAST_ROWS}.")
    if job.regression:
        _check_targets(job.table, rows)
        return
    sizes = np.unique(rows.targets, return_counts=True)[1]
    if len(sizes) < 2:
        raise InputError(f"'{name}' in {job.table} has one value in every row. Choose another --target.")
    if 2 * (sizes == 1).sum() > count:
        raise InputError(
            f"'{name}' in {job.table} has {len(sizes):,} values in {count:,} rows, too many to be classes. "
            "To predict a quantity, use `metriclab fit arf`."
        )


def _check_targets(path: Path, rows: Rows) -> None:
    if (far := outlying_targets(rows.targets)).any():
        where = _rows_at(path, rows.positions[far.any(axis=1)].tolist())
        raise InputError(
            f"{where}: the target {rows.targets[far][0]:g} is so far out that it would rule the score. "
            "Correct it, delete the row, or take logarithms."
        )


def _rows_at(path: Path, positions: list[int]) -> str:
    return f"{path}, {'row' if is_npz(path) else 'line'} {quoted(positions)}"


def _check_labels(job: FitJob, train: Rows, test: Rows) -> list[str]:
    """Refuse test labels that the model could never predict, or return a note if they are few."""
    known, labels = np.unique(train.targets.astype(str)), test.targets.astype(str)
    name = job.columns.targets[0]
    if not len(new := labels[~np.isin(labels, known)]):
        return []
    found = f"{len(new):,} of the {len(test):,} rows of {job.test} have a label that {job.table} lacks"
    found += f": {quoted(new.tolist())}."
    if (alike := np.intersect1d(spelled_as(new, known), known)).size:
        raise InputError(f"{found} It has {quoted(alike.tolist())}. Spell the labels alike in both.")
    if len(new) > len(test) / 100 and name not in job.columns.keep:
        raise InputError(
            f"{found} Spell them like {quoted(known.tolist())}, or pass --keep '{name}' to score them anyway."
        )
    return [f"{found} They count as errors."]


def _split(job: FitJob, rows: Rows, notes: list[str]) -> tuple[Rows, Rows]:
    """Hold out evenly spaced rows of a shuffle grouped by class. Every class keeps a row for training."""
    originals = _originals(rows)
    order = np.random.default_rng(job.seed).permutation(np.unique(originals))
    if (distinct := len(order)) < len(rows):
        notes.append(f"Repeated rows: {len(rows) - distinct:,}. Each is held out only with its copies.")
    if not job.regression:
        _, firsts, classes = np.unique(rows.targets[order], return_index=True, return_inverse=True)
        order = np.delete(order, firsts)[np.argsort(np.delete(firsts[classes], firsts), kind="stable")]
    count = min(max(round(job.holdout * distinct), 1), len(order) - 2)
    held = np.isin(originals, order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])
    return rows[~held], rows[held]


def _originals(rows: Rows) -> np.ndarray:
    """Each row's first copy. Where the columns have so few values that rows repeat by chance, itself."""
    from metriclab.data.duplicates import first_occurrences, hashes  # loads the image libraries

    classes = np.unique(rows.targets, return_inverse=True, axis=0)[1]
    originals = first_occurrences(hashes(row.tobytes() for row in np.column_stack([rows.features, classes])))
    enough = LEAST_ROWS + (0 if rows.targets.ndim > 1 else classes.max())
    frequencies = (np.unique(column, return_counts=True)[1] / len(rows) for column in rows.features.T)
    if (
        enough <= len(np.unique(originals)) < len(rows)
        and len(rows) * np.prod([f @ f for f in frequencies]) < 0.1
    ):
        return originals
    return np.arange(len(rows))


class _InlierScaler(StandardScaler):
    """Measures the columns without the outliers, which would squeeze the other values together."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        return super().fit(X[~outlying_rows(X, np.zeros(len(X)) if y.dtype.kind == "f" else y)])


def _build(job: FitJob) -> tuple[Pipeline, Pipeline, str]:
    """The model, its baseline, and the baseline's name."""
    estimator = ESTIMATORS[job.method](random_state=job.seed).set_params(**job.settings)
    if job.method == "lmnn":
        from sklearn.neighbors import KNeighborsClassifier  # slow to import

        vote = KNeighborsClassifier(estimator.n_neighbors)
        model = [("lmnn", estimator), ("predict", vote)]
        baseline, name = clone(vote), f"Euclidean {estimator.n_neighbors}-NN"
    else:
        model = [("predict", estimator)]
        baseline, name = clone(estimator).set_params(alternating=False), "same forest, not alternating"
    scale = [("scale", _InlierScaler())] if job.standardize else []
    return Pipeline([*scale, *model]), clone(Pipeline([*scale, ("predict", baseline)])), name


def _fit(model: Pipeline, rows: Rows) -> Pipeline:
    voters = getattr(model[-1], "n_neighbors", 0)
    if isinstance(voters, int) and voters > len(rows):
        raise InputError(f"n_neighbors is {voters}, and there are {len(rows)} training rows. Lower it.")
    return model.fit(rows.features, rows.targets[:, 0] if rows.targets.shape[1:] == (1,) else rows.targets)


def _error(job: FitJob, model: Pipeline, test: Rows) -> float:
    predicted = model.predict(test.features)
    if job.regression:
        if predicted.size != test.targets.size:
            raise InputError(f"The targets in {job.test} and {job.table} differ in width. Save them alike.")
        return float(np.sqrt(np.mean((predicted.reshape(test.targets.shape) - test.targets) ** 2)))
    return float(np.mean(predicted.astype(str) != test.targets.astype(str)))


def _write(job: FitJob, path: Path, model: Pipeline, features: np.ndarray) -> None:
    predictions = model.predict(features)
    embeddings = model[:-1].transform(features) if job.method == "lmnn" else np.empty((len(features), 0))
    if is_npz(path):
        arrays: Any = {"predictions": predictions} | ({"embeddings": embeddings} if embeddings.size else {})
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)
        return
    predictions = predictions.reshape(len(features), -1)
    names = list(job.columns.targets)
    if len(names) != predictions.shape[1]:
        names = [f"target{number}" for number in range(predictions.shape[1])]
    header = [*(f"lmnn{number}" for number in range(embeddings.shape[1])), *(f"predicted {n}" for n in names)]
    rows = zip(embeddings.tolist(), predictions.tolist(), strict=True)
    write_csv(path, header, ([*left, *right] for left, right in rows))
