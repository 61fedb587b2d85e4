# @package _global_
# sampler=stochastic_class with every pair of its batches, and with its settings under `miner`.
defaults:
  - /sampler/_stochastic_class@miner
  - _self_
  - override /sampler: stochastic_class

sampler:
  features: ${miner.features}
  per_class: ${miner.per_class}
  alphas: ${miner.alphas}
  beta: ${miner.beta}
  refresh_every: ${miner.refresh_every}
  lag: ${miner.lag}
  signature_weight: ${miner.signature_weight}
  signature_loss: ${miner.signature_loss}
  search: null
