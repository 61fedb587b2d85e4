# Each class's proxy pulls its members in the batch and pushes the rest.
_target_: metriclab.losses.ProxyAnchorLoss
default_miner: none
num_classes: auto
embedding_dim: auto
margin: 0.1
scale: 12.0
search:
  margin: {low: 0.0, high: 0.3}
  scale: {low: 6, high: 64, log: true}
