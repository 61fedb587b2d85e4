# @package _global_
# Stanford Cars in the usual published setting. Smoke-tested only: not run in full.
defaults:
  - _published
  - override /data: cars
  - _self_

trainer:
  max_steps: 2700  # 40 passes
