"""Exact retrieval scores and nearest neighbours, for anyone's embeddings."""

from metriclab.evaluation.evaluator import Evaluator, evaluate
from metriclab.evaluation.neighbours import nearest
from metriclab.evaluation.results import QueryScores

__all__ = ["Evaluator", "QueryScores", "evaluate", "nearest"]
