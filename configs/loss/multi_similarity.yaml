# Soft maxima over each anchor's positive and negative cosines.
_target_: metriclab.losses.MultiSimilarityLoss
default_miner: multi_similarity
alpha: 2.0
beta: 10.0
base: 0.5
search:
  alpha: {low: 1, high: 8, log: true}
  beta: {low: 4, high: 60, log: true}
  base: {low: 0.2, high: 0.9}
