# A linear warm-up, and a learning rate that is multiplied by gamma every so many epochs.
defaults: [cosine, _self_]

_target_: metriclab.training.schedules.epoch_decay
epochs: 10
gamma: 0.5
steps_per_epoch: auto
