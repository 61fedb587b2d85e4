# A softmax over the cosines with one learned vector for each class.
_target_: metriclab.losses.NormalizedSoftmaxLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 20.0
search:
  scale: {low: 8, high: 64, log: true}
