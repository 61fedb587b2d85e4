"""Metric learning: train, evaluate and compare embeddings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metriclab.evaluation import evaluate
    from metriclab.serving import load

__all__ = ["evaluate", "load"]

_HOMES = {"evaluate": "metriclab.evaluation", "load": "metriclab.serving"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import metriclab` loads no torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'metriclab' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
