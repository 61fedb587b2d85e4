# @package _global_
# For SOP and In-Shop, the authors give settings only for BN-Inception. These are those, on ResNet-50.
defaults: [_published, _self_]

batch_size: 180
backbone:
  freeze_batch_norm: false
optimizer:
  lr: 6.0e-4
  loss_lr: 6.0e-2
scheduler:
  epochs: 20
  gamma: 0.25
