# A linear warm-up, and a learning rate that is multiplied by gamma every step_size steps.
defaults: [cosine, _self_]

_target_: metriclab.training.schedules.step_decay
step_size: auto  # a third of the steps
gamma: 0.1
