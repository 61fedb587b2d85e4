# The same scores, always searched with FAISS.
defaults:
  - auto
  - _self_

route: faiss
