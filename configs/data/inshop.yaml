# @package _global_
# In-Shop Clothes Retrieval: its queries search its gallery.
defaults: [_images@data, _self_]

data:
  _target_: metriclab.data.readers.inshop.read_inshop
  root: ???
evaluator:
  ks: [1, 10, 20, 30]
