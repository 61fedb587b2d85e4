"""Alternating forests: all trees grow together, and each depth corrects the forest so far."""

from metriclab.estimators.forests.classifier import AlternatingDecisionForest
from metriclab.estimators.forests.regressor import AlternatingRegressionForest

__all__ = ["AlternatingDecisionForest", "AlternatingRegressionForest"]
