# @package _global_
# The best that we know for Cars in half an hour of two cores. It caches 2.5 GB.
defaults:
  - _best
  - override /data: cars
  - _self_

batch_size: 48
data:
  image_size: 224
  train_size: 168
backbone:
  drop_tokens: 0.5
  blend: 0.3
head:
  shrinkage: 0.1
loss:
  scale: 7.0
optimizer:
  lr: 6.0e-5
  loss_lr: 1.0e-3
trainer:
  max_steps: 530
