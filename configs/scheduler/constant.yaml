# A linear warm-up, then a constant learning rate.
defaults: [cosine, _self_]

_target_: metriclab.training.schedules.constant
