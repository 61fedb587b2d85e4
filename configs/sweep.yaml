# What a Hydra launcher sees of a sweep. The jobs are composed and checked beforehand, so only a number is left.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

task: 0

hydra:
  output_subdir: null
  sweep:
    subdir: .
