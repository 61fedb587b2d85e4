"""Metric learning: train, evaluate and compare embeddings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metriclab.evaluation import evaluate
    from metriclab.experiments.api import train
    from metriclab.serving import load
    from metriclab.training.datamodule import MetricDataModule
    from metriclab.training.module import MetricModule

__all__ = ["MetricDataModule", "MetricModule", "evaluate", "load", "train"]
__version__ = "0.5.0"

_HOMES = {
    "MetricDataModule": "training.datamodule",
    "MetricModule": "training.module",
    "evaluate": "evaluation",
    "load": "serving",
    "train": "experiments.api",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import metriclab` loads no torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'metriclab' has no attribute {name!r}")
    return getattr(import_module(f"metriclab.{_HOMES[name]}"), name)
