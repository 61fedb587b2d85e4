# @package _global_
# The last blocks of DINOv2-base under a fixed whitening head, on cached tokens: what time_limit=30m plans
# for these data sets on two cores with bf16.
defaults:
  - override /backbone: timm
  - override /head: whitening
  - override /loss: normalized_softmax

batch_size: 32
per_class: 2
backbone:
  name: vit_base_patch14_reg4_dinov2.lvd142m  # in probes, registers gain 16 points on Cars and 2 on CUB
  drop_tokens: 0.0
data:
  image_size: 224
  cache_tokens: true
head:
  frozen: true
optimizer:
  loss_lr: 1.0e-3
