# @package _global_
# CUB-200-2011 in the usual published setting. Smoke-tested only: not run in full.
defaults:
  - _published
  - override /data: cub
  - _self_

trainer:
  max_steps: 1000  # 20 passes
