# Pulls positive pairs together, and pushes negative pairs out to the margin.
_target_: metriclab.losses.ContrastiveLoss
default_miner: all
margin: 1.0
search:
  margin: {low: 0.5, high: 1.4}
