"""Which rows of the training set make each batch."""

from metriclab.samplers.class_balanced import ClassBalancedSampler
from metriclab.samplers.shuffled import ShuffledSampler
from metriclab.samplers.stochastic_class import StochasticClassSampler

__all__ = ["ClassBalancedSampler", "ShuffledSampler", "StochasticClassSampler"]
