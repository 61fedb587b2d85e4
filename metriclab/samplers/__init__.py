"""Batch samplers, which choose the rows of the training set that make each batch.

A sampler is made as `Sampler(labels, batch_size, per_class, seed)`, and is then called with each batch's
number. Pass its class, or a `functools.partial` of it, as the `sampler` of `MetricDataModule` or
`metriclab.train`.
"""

from metriclab.samplers.class_balanced import ClassBalancedSampler
from metriclab.samplers.shuffled import ShuffledSampler
from metriclab.samplers.stochastic_class import StochasticClassSampler

__all__ = ["ClassBalancedSampler", "ShuffledSampler", "StochasticClassSampler"]
