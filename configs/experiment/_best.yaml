# @package _global_
# DINOv2-small's last four blocks under a fixed whitening head, on cached tokens. The settings were chosen on
# validation classes; the run then trains on all training classes, and keeps its last step.
defaults:
  - override /backbone: dinov2_small
  - override /head: whitening
  - override /loss: normalized_softmax

batch_size: 32
per_class: 2
data:
  val_fraction: 0
  cache_tokens: true
backbone:
  train_blocks: 4
head:
  frozen: true
loss:
  scale: 9.0
