"""LMNN and the alternating forests, in scikit-learn's API."""

from metriclab.estimators.forests import AlternatingDecisionForest, AlternatingRegressionForest
from metriclab.estimators.lmnn import LMNN

__all__ = ["LMNN", "AlternatingDecisionForest", "AlternatingRegressionForest"]
