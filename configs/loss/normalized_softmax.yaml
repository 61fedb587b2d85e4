# A softmax over the cosines with one learned vector for each class.
_target_: metriclab.losses.NormalizedSoftmaxLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 12.0
search:
  scale: {low: 6, high: 64, log: true}
