# @package _global_
# The pooled classes are embedded anew each step, by the current model. The signature loss keeps our scale and
# weight; experiment=stochastic_class_paper has the paper's.
defaults: [stochastic_class, _self_]

miner:
  features: fresh
  lag: 1
