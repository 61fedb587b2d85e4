# Pulls each anchor's k nearest positives, and pushes out the negatives that come among them.
_target_: metriclab.losses.LMNNLoss
default_miner: all
k: 3
mu: 0.98  # the weight of the push; at 0.5 the pull collapses a deep network
margin: 0.3
search:
  k: [1, 2, 3]
  mu: {low: 0.85, high: 1.0}
  margin: {low: 0.05, high: 0.8}
