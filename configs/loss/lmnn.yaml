# Pulls each anchor's k nearest positives, and pushes out the negatives that come among them.
_target_: metriclab.losses.LMNNLoss
default_miner: all
k: 3
mu: 0.5  # the push's share
margin: 0.2
search:
  k: [1, 2, 3]
  mu: {low: 0.4, high: 0.98}
  margin: {low: 0.05, high: 0.8}
