# @package _global_
# The best that we know for CUB in half an hour of two cores. It caches 2.3 GB.
defaults:
  - _best
  - override /data: cub
  - _self_

data:
  image_size: 224
backbone:
  drop_tokens: 0.25
head:
  shrinkage: 3
optimizer:
  lr: 3.0e-5
trainer:
  max_steps: 180
