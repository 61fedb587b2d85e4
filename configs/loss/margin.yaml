# Keeps positives a margin inside the distance beta, and negatives a margin outside.
_target_: metriclab.losses.MarginLoss
default_miner: distance_weighted
margin: 0.2
beta: 1.2
learn_beta: false
search:
  margin: {low: 0.05, high: 0.4}
  beta: {low: 0.6, high: 1.3}
