# @package _global_
# Proxy-Anchor on In-Shop. It has not been run to the end.
defaults:
  - _published_products
  - override /data: inshop
  - _self_

evaluator:
  ks: [1, 10, 20, 30, 40]
