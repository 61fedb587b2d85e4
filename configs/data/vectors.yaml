# @package _global_
# A head trained on your own .npz of `embeddings` and `labels`.
defaults:
  - _self_
  - override /backbone: none
  - override /head: linear

data:
  _target_: metriclab.data.readers.vectors.read_vectors
  root: ???
