# @package _global_
# The best that we know for Cars. It caches 6.5 GB.
defaults:
  - _best
  - override /data: cars
  - _self_

backbone:
  train_blocks: 2  # on DINOv2-small, four gain a point at three times the cost of a step
head:
  fit_images: 1747
loss:
  scale: 8.0  # on DINOv2-small, 24 loses four points
optimizer:
  lr: 2.3e-5
trainer:
  max_steps: 482
