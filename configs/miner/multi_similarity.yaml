# Pairs whose cosine comes within epsilon of the hardest pair of the other kind.
_target_: metriclab.mining.MultiSimilarityMiner
epsilon: 0.1
search:
  epsilon: {low: 0.02, high: 0.4, log: true}
