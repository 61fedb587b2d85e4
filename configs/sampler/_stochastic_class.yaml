features: bank  # recent embeddings; or fresh, which embeds the pooled classes anew each step
per_class: ${per_class}  # η: the anchors in a batch
alphas: [3, 4, 5]  # the class pool has α times the classes that fit in a batch
beta: 5  # the instance pool has β times the images that the batch needs; null: no cut
refresh_every: 5  # steps between refreshes of the bank's stalest entries
lag: 2  # a batch is chosen this many steps before it is trained on
signature_weight: 0.1
signature_loss:  # left out for a loss with proxies, which serve as the signatures
  _target_: metriclab.losses.NormalizedSoftmaxLoss
  _partial_: true
  scale: 20.0  # the paper's loss has 1
search:
  beta: {low: 2, high: 20, log: true}
  signature_weight: {low: 0.01, high: 1, log: true}
