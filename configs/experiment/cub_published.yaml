# @package _global_
# Proxy-Anchor on CUB-200-2011, with its authors' settings for ResNet-50. It has not been run to the end.
defaults:
  - _published
  - override /data: cub
  - _self_

scheduler:
  epochs: 5
callbacks:
  freeze_backbone:
    epochs: 5
