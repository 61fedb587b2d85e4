# Caffe's SigmoidCrossEntropyLoss on a linear classifier, each class against the rest.
_target_: metriclab.losses.CaffeSigmoidCrossEntropyLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 8.0
search:
  scale: {low: 2, high: 32, log: true}
