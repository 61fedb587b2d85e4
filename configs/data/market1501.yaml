# @package _global_
# Market-1501: its queries search its gallery, by the camera protocol. Recall@K is the rank-K accuracy.
defaults: [_images@data, _self_]

data:
  _target_: metriclab.data.readers.market1501.read_market1501
  root: ???
evaluator:
  ks: [1, 5, 10]
