# Pairs whose cosine comes within epsilon of the hardest pair of the other kind.
_target_: metriclab.mining.MultiSimilarityMiner
epsilon: 0.02
search:
  epsilon: {low: 0.005, high: 0.2, log: true}
