freeze_backbone:
  _target_: metriclab.training.freezing.FreezeBackbone
  epochs: 1  # in which only the head and the loss's weights learn
  steps_per_epoch: auto
