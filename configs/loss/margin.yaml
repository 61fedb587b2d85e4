# Keeps positives a margin inside the distance beta, and negatives a margin outside.
_target_: metriclab.losses.MarginLoss
default_miner: distance_weighted
margin: 0.3
beta: 1.2
learn_beta: false
search:
  margin: {low: 0.1, high: 0.5}
  beta: {low: 0.9, high: 1.4}
