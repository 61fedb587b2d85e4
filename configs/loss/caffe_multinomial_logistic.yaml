# Caffe's MultinomialLogisticLoss on a linear classifier's softmax.
_target_: metriclab.losses.CaffeMultinomialLogisticLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 8.0
search:
  scale: {low: 2, high: 32, log: true}
