# @package _global_
# The setting that most papers report: ResNet-50, 512 dimensions, 224 px crops of whole photos, and every
# training class for a fixed budget. It wants a GPU. Smoke-tested only: not run in full, and not tuned.
defaults:
  - override /backbone: resnet50
  - override /head: linear
  - override /loss: proxy_anchor

batch_size: 120
per_class: 2
data:
  val_fraction: 0
  image_size: 224
  resize: crop
  augmentation:
    min_area: 0.2
head:
  dim: 512
loss:
  scale: 32.0
optimizer:
  lr: 1.0e-4
