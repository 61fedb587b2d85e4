import os
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Test processes run side by side, and spinning thread pools would starve each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["METRICLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("METRICLAB_DATA"):
        pytest.skip("set METRICLAB_DATA to the folder of real data sets")
    return Path(os.environ["METRICLAB_DATA"]).resolve()
