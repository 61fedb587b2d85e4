# The same scores without loading FAISS, whose OpenMP runtime can clash with torch's on macOS.
defaults:
  - faiss
  - _self_

route: tiled
