"""A look inside a run's stored embeddings: similarities, confusions and a map. Each works on a sample."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from metriclab.data.readers.vectors import read_vectors
from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.evaluation import RetrievalTask
from metriclab.reports.discovery import Run
from metriclab.reports.rankings import Rankings, task_of, without_junk
from metriclab.runs.folder import RunFolder

_PAIRS = 40_000
_MAX_MULTIPLICATIONS = 5e10  # enough for every query of CUB and Cars
_POINTS = 480


@dataclass(frozen=True)
class Confusion:
    """`count` of the `queries` ranked in class `label` have a nearest neighbour in class `other`."""

    label: str
    other: str
    count: int
    queries: int


@dataclass(frozen=True)
class MappedClass:
    """One class's points in the t-SNE plot."""

    label: str
    paths: list[str]
    coordinates: np.ndarray  # points × 2, within 0..1


def stored_embeddings(run: Run) -> list[Samples]:
    """The queries behind the run's scores, and then their gallery if they have one. Empty if not stored."""
    if run.part is None:
        return []
    parts = ["test", "gallery"] if run.part == "test" and "gallery" in run.record["splits"] else [run.part]
    sides = []
    for path in map(RunFolder(run.path).embeddings_file, parts):
        if not path.is_file():
            return []
        try:
            sides.append(without_junk(read_vectors(path)))
        except InputError as error:
            raise InputError(f"{path} is damaged. Delete it for a report without it.") from error
    return sides


def stored_task(run: Run) -> tuple[RetrievalTask, np.ndarray] | None:
    """The retrieval task behind the run's scores, and the paths of the rows that it searches."""
    if not (sides := stored_embeddings(run)):
        return None
    return task_of(sides[0], sides[1] if len(sides) > 1 else None), sides[-1].paths


def pair_similarities(task: RetrievalTask) -> tuple[np.ndarray, np.ndarray]:
    """Cosines of random queries with positives, and with negatives."""
    random = np.random.default_rng(0)
    queries = random.choice(np.flatnonzero(task.relevant), _PAIRS)
    labels, order = task.labels[queries], task.gallery_labels.argsort(kind="stable")
    first, last = (task.gallery_labels[order].searchsorted(labels, side) for side in ("left", "right"))

    def measure(rows: np.ndarray, positive: bool) -> np.ndarray:
        kept = (task.gallery_labels[rows] == labels) == positive
        scores = task.pair_scores(queries[kept], rows[kept])
        return scores[~np.isnan(scores)]

    return measure(order[random.integers(first, last)], True), measure(random.choice(order, _PAIRS), False)


def confusions(task: RetrievalTask, count: int) -> tuple[list[Confusion], int]:
    """The commonest mistakes of the nearest neighbour, and the number of queries that were ranked."""
    rankings = Rankings.of(task, 1, _MAX_MULTIPLICATIONS)
    labels, found = task.labels[rankings.queries], task.gallery_labels[rankings.neighbours[:, 0]]
    sizes = np.bincount(labels).tolist()
    mistakes = Counter(zip(labels[labels != found].tolist(), found[labels != found].tolist(), strict=True))
    worst = sorted(mistakes, key=lambda pair: (-mistakes[pair], sizes[pair[0]], pair))[:count]
    names = task.classes
    return [Confusion(names[a], names[b], mistakes[a, b], sizes[a]) for a, b in worst], len(labels)


def embedding_map(task: RetrievalTask, paths: np.ndarray, count: int) -> list[MappedClass]:
    """t-SNE of up to `count` random classes of the searched rows. Classes of one row come last."""
    from sklearn.manifold import TSNE

    random, sizes = np.random.default_rng(0), np.bincount(task.gallery_labels)
    chosen = sorted(random.permutation(np.flatnonzero(sizes)), key=lambda label: sizes[label] == 1)[:count]
    members = {
        label: random.permutation(np.flatnonzero(task.gallery_labels == label))[: _POINTS // len(chosen)]
        for label in sorted(chosen, key=lambda label: task.classes[label])
    }
    points = task.gallery[np.concatenate(list(members.values()))]
    if len(points) < 4:
        return []
    perplexity = min(30, (len(points) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init="random", max_iter=600, random_state=0)
    coordinates = tsne.fit_transform(points)
    coordinates = (coordinates - coordinates.min(axis=0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-9)
    parts = np.split(coordinates, np.cumsum([len(rows) for rows in members.values()])[:-1])
    return [
        MappedClass(task.classes[label], paths[rows].tolist(), part)
        for (label, rows), part in zip(members.items(), parts, strict=True)
    ]
