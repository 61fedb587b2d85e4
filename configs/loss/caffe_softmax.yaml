# Caffe's SoftmaxWithLoss on a linear classifier.
_target_: metriclab.losses.CaffeSoftmaxLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 8.0
search:
  scale: {low: 2, high: 32, log: true}
