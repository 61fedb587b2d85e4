"""Large-margin nearest neighbours."""

from metriclab.estimators.lmnn.estimator import LMNN

__all__ = ["LMNN"]
