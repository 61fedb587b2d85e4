# A normalized softmax with a margin on the true class's cosine.
_target_: metriclab.losses.CosFaceLoss
default_miner: none
num_classes: auto
embedding_dim: auto
margin: 0.15
scale: 16.0
search:
  margin: {low: 0.05, high: 0.5}
  scale: {low: 8, high: 64, log: true}
