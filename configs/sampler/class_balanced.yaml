# per_class images of each class in a batch. Classes take turns in shuffled order.
_target_: metriclab.samplers.ClassBalancedSampler
