# @package _global_
# Class-based mining in the form of Suh et al. (CVPR 2019): fresh features, and a signature loss with no scale
# and no weight. The network and the schedule are ours. See docs/recipes.md.
defaults:
  - override /backbone: resnet18
  - override /head: linear
  - override /loss: weighted_triplet
  - override /sampler: stochastic_class

batch_size: 60
per_class: 10
loss:
  margin: 0.2
sampler:
  features: fresh
  lag: 1
  signature_weight: 1.0
  signature_loss:
    scale: 1.0
