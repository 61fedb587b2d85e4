# Caffe's ContrastiveLoss: one mean over all chosen pairs, positive and negative alike.
_target_: metriclab.losses.CaffeContrastiveLoss
default_miner: all
margin: 1.0
legacy_version: false
search:
  margin: {low: 0.8, high: 1.8}
