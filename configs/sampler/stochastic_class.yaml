# Chooses each batch from the whole training set, around one class, through learned class signatures.
defaults: [_stochastic_class, _self_]

_target_: metriclab.samplers.StochasticClassSampler
