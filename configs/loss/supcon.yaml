# Supervised contrastive: a softmax over each anchor's pairs, scored at its positives.
_target_: metriclab.losses.SupConLoss
default_miner: all
temperature: 0.1
search:
  temperature: {low: 0.03, high: 0.3, log: true}
