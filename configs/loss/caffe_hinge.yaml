# Caffe's HingeLoss on a linear classifier, each class against the rest.
_target_: metriclab.losses.CaffeHingeLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 1.0
norm: L2
search:
  scale: {low: 0.25, high: 4, log: true}
  norm: [L1, L2]
