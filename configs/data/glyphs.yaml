# @package _global_
# Characters drawn from matplotlib's fonts. Needs no download.
defaults:
  - _images@data
  - _self_
  - override /backbone: tiny
  - override /head: linear

data:
  _target_: metriclab.data.readers.glyphs.read_glyphs
  classes: 300
  per_class: 14
  image_size: 32
  resize: squash
  augmentation:
    min_area: 0.8
    max_aspect: 1.15
    flip: false  # b is not d
trainer:
  max_steps: 400
