# @package _global_
# The best that we know for CUB. It caches 4.7 GB.
defaults:
  - _best
  - override /data: cub
  - _self_

backbone:
  name: vit_base_patch14_reg4_dinov2.lvd142m
  train_blocks: 2
  drop_tokens: 0.0
