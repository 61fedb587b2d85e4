# @package _global_
# Random batches, class-level mining, the bank, and fresh features, over three seeds.
defaults:
  - override /backbone: resnet18
  - override /head: linear

backbone:
  frozen: true
trainer:
  max_steps: 300

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      miner: all,stochastic_class_only,stochastic_class,stochastic_class_fresh
      seed: 0,1,2
