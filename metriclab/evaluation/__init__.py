"""Exact retrieval scores and nearest neighbours, for anyone's embeddings."""

from metriclab.evaluation.evaluator import Evaluator, evaluate
from metriclab.evaluation.neighbours import nearest
from metriclab.evaluation.reranking import RERANK_SETTINGS
from metriclab.evaluation.results import QueryScores
from metriclab.evaluation.retrieval_task import RetrievalTask

__all__ = ["RERANK_SETTINGS", "Evaluator", "QueryScores", "RetrievalTask", "evaluate", "nearest"]
