# @package _global_
# Proxy-Anchor on Stanford Cars, with its authors' settings for ResNet-50. It has not been run to the end.
defaults:
  - _published
  - override /data: cars
  - _self_

scheduler:
  epochs: 10
callbacks:
  freeze_backbone:
    epochs: 5
