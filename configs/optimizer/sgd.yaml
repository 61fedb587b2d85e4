defaults: [adamw, _self_]

_target_: metriclab.training.optimizers.SGD
momentum: 0.9
