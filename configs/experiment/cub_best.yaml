# @package _global_
# The best that we know for CUB. It caches 4.7 GB.
defaults:
  - _best
  - override /data: cub
  - _self_

batch_size: 16
backbone:
  train_blocks: 8
head:
  fit_images: 1191
loss:
  scale: 7.9
optimizer:
  lr: 8.3e-6  # birds are close to the pretraining, so the weights should move little
trainer:
  max_steps: 298  # one epoch; four times as many gain about half a point
