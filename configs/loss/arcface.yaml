# A normalized softmax with a margin on the true class's angle.
_target_: metriclab.losses.ArcFaceLoss
default_miner: none
num_classes: auto
embedding_dim: auto
margin: 0.2  # radians
scale: 16.0
search:
  margin: {low: 0.05, high: 0.6}
  scale: {low: 8, high: 64, log: true}
