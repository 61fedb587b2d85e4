# @package _global_
# The best that we know for Cars in half an hour of two cores. It caches 2.8 GB.
defaults:
  - _best
  - override /data: cars
  - _self_

data:
  image_size: 210
backbone:
  drop_tokens: 0.5
head:
  shrinkage: 0.3
optimizer:
  lr: 6.0e-5
trainer:
  max_steps: 250
