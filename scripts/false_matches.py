"""False-match rates on the test classes of finished runs: python scripts/false_matches.py RUN..."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from metriclab.data.readers.vectors import read_vectors
from metriclab.serving import Embeddings, Index, load, update_index


def matches(run: Path) -> None:
    """Index half the photos of half the test classes, and search for all the other test photos."""
    model, test, false, right = load(run, "cpu"), read_vectors(run / "test.npz"), [], []

    def part(rows: np.ndarray) -> Embeddings:
        return Embeddings(test.vectors[rows], test.labels[rows], test.paths[rows], model.fingerprint)

    for seed in range(10):
        random = np.random.default_rng(seed)
        inside = np.isin(test.labels, random.permutation(np.unique(test.labels))[::2])
        indexed = inside & (random.random(len(test)) < 0.5)
        with tempfile.TemporaryDirectory() as folder:
            update_index(model, part(indexed), Path(folder, "index"))
            index = Index(Path(folder, "index"), "cpu")
            answers = [index.search(part(~indexed), 1, false_match_rate=rate) for rate in (0.05, 0.01)]
        labels, known = np.array([[result.label for result in each] for each in answers]), inside[~indexed]
        false.append(np.not_equal(labels[:, ~known], None).mean(axis=1))
        right.append((labels == test.labels[~indexed])[:, known].mean(axis=1))
    for rate, wrong, good in zip((0.05, 0.01), np.transpose(false), np.transpose(right), strict=True):
        spread = f"{wrong.mean():.1%} ({wrong.min():.1%} to {wrong.max():.1%})"
        print(f"{run.name:16} stated {rate:.0%}: false matches {spread}, right labels {good.mean():.0%}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        matches(Path(name))
