# @package _global_
# The class stage alone: the batch is drawn from whole classes near the anchors.
defaults: [stochastic_class, _self_]

miner:
  beta: null
  search: null
