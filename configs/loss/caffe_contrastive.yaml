# Caffe's ContrastiveLoss: one mean over all chosen pairs, so it wants about as many of each kind.
_target_: metriclab.losses.CaffeContrastiveLoss
default_miner: random
margin: 1.0
legacy_version: false
search:
  margin: {low: 0.8, high: 1.8}
