import numpy as np
import pytest

from metriclab.evaluation import neighbours, ranking, verification


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few hundred rows span many tiles, blocks and threads, with ragged edges."""
    monkeypatch.setattr(ranking, "_TILE", 97)
    monkeypatch.setattr(verification, "_TILE", 53)
    monkeypatch.setattr(neighbours, "_LISTED_KEYS", 2**14)
    monkeypatch.setattr(neighbours, "_GPU_KEYS", 2**16)
    monkeypatch.setattr("metriclab.evaluation.blocks.thread_count", lambda: 3)


@pytest.fixture
def clusters():
    def make(rows=300, classes=40, dimensions=12, noise=0.8, seed=0):
        random = np.random.default_rng(seed)
        labels = random.integers(classes, size=rows)
        centres = random.normal(size=(classes, dimensions))
        return (centres[labels] + noise * random.normal(size=(rows, dimensions))).astype(np.float32), labels

    return make
