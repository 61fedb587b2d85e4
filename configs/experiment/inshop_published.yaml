# @package _global_
# In-Shop in the usual published setting. Smoke-tested only: not run in full.
defaults:
  - _published
  - override /data: inshop
  - _self_

backbone:
  freeze_batch_norm: false
optimizer:
  lr: 3.0e-4
  loss_lr: 3.0e-2
trainer:
  max_steps: 11000  # 50 passes
