# @package _global_
# Stanford Online Products, with its standard split.
defaults: [_images@data, _self_]

data:
  _target_: metriclab.data.readers.sop.read_sop
  root: ???
evaluator:
  ks: [1, 10, 100, 1000]
