# The same scores, always searched with NumPy alone.
defaults:
  - auto
  - _self_

route: tiled
