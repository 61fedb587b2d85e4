# @package _global_
# The pooled classes are embedded anew each step, by the current model.
defaults: [stochastic_class, _self_]

miner:
  features: fresh
  lag: 1
