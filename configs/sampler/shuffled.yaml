# Random batches: each epoch shuffles the images, whatever their class. per_class has no effect.
_target_: metriclab.samplers.ShuffledSampler
