# @package _global_
# The settings of the Proxy-Anchor authors' code (tjddus9597/Proxy-Anchor-CVPR2020), on ResNet-50. It wants a GPU.
# docs/recipes.md lists what still differs. These recipes have not been run to the end.
defaults:
  - override /backbone: resnet50
  - override /head: linear
  - override /loss: proxy_anchor
  - override /sampler: shuffled
  - override /scheduler: step_epochs
  - override /callbacks: freeze_backbone

batch_size: 120
data:
  val_fraction: 0
  image_size: 224
  resize: crop
  augmentation:
    min_area: 0.08
head:
  pooling: avg_max
  dim: 512
  fit_images: 0  # the projection and the proxies start at random
loss:
  scale: 32.0
optimizer:
  lr: 1.0e-4
  loss_lr: 1.0e-2
  warmup: 0.0
trainer:
  max_epochs: 60
  precision: 32
  gradient_clip_val: 10.0
  gradient_clip_algorithm: value
