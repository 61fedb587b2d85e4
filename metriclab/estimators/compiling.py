"""How the estimators' loops are compiled."""

from metriclab.compiling import compiled

__all__ = ["compiled"]
