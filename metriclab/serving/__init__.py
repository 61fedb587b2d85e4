"""A trained model at work: embedding new images, the search index, and export."""

from metriclab.serving.embeddings import Embeddings
from metriclab.serving.export import export_onnx
from metriclab.serving.index import Index, Match, Result, Suspect
from metriclab.serving.loading import load
from metriclab.serving.model import Model
from metriclab.serving.picture import save_picture
from metriclab.serving.thresholds import Rate, Threshold
from metriclab.serving.updating import Changes, update_index

__all__ = [
    "Changes",
    "Embeddings",
    "Index",
    "Match",
    "Model",
    "Rate",
    "Result",
    "Suspect",
    "Threshold",
    "export_onnx",
    "load",
    "save_picture",
    "update_index",
]
