import os
from itertools import count
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Test processes run side by side, and spinning thread pools would starve each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "posix: needs signals, fork, file modes or a shell, so skips on Windows"
    )


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["METRICLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("METRICLAB_DATA"):
        pytest.skip("set METRICLAB_DATA to the folder of real data sets")
    return Path(os.environ["METRICLAB_DATA"]).resolve()


@pytest.fixture
def train(tmp_path):
    """Run an experiment in this process, on the CPU, in a new folder; returns its RunFolder."""
    from metriclab.experiments.config import compose_config
    from metriclab.experiments.run import run_experiment

    numbers = count()

    def run(*overrides, config_dir=None):
        usual = [
            f"run_dir={tmp_path / f'run{next(numbers)}'}",
            "trainer.accelerator=cpu",
            "trainer.precision=32",
        ]
        return run_experiment(compose_config([*usual, *overrides], config_dir))

    return run


@pytest.fixture(scope="session")
def few_glyphs():
    return ("data.classes=30", "data.per_class=6", "batch_size=16", "trainer.max_steps=6")


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """Overrides for 80 classes that differ in 8 dimensions, hidden by noise in 16 more."""
    import numpy as np  # not at the top: it must load after the thread limit is set

    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(80), 10)
    signal = random.normal(size=(80, 8))[labels] + 0.3 * random.normal(size=(800, 8))
    path = tmp_path_factory.mktemp("vectors") / "vectors.npz"
    np.savez(path, embeddings=np.hstack([signal, 1.5 * random.normal(size=(800, 16))]), labels=labels)
    return ("data=vectors", f"data.root={path}")
