# @package _global_
# Proxy-Anchor on Stanford Online Products. It has not been run to the end.
defaults:
  - _published_products
  - override /data: sop
  - _self_
