# A weighted sum of two losses: loss=sum loss@loss.terms.second=caffe_euclidean loss.weights.second=0.1
defaults:
  - /loss@terms.first: weighted_triplet
  - /loss@terms.second: normalized_softmax
  - _self_

_target_: metriclab.losses.WeightedSum
weights:
  first: 1.0
  second: 0.1
