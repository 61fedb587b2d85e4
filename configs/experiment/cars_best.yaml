# @package _global_
# The best that we know for Cars. It caches 6.5 GB.
defaults:
  - _best
  - override /data: cars
  - _self_

backbone:
  name: vit_base_patch14_reg4_dinov2.lvd142m  # untrained, registers nearly double the MAP@R on cars
  train_blocks: 2  # more gain about a point, at three times the cost of a step
  drop_tokens: 0.0
head:
  fit_images: 1747
loss:
  scale: 8.0  # at 24 it loses four points
optimizer:
  lr: 2.3e-5
trainer:
  max_steps: 482
