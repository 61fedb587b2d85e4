# Uniform (positive, negative) draws for each anchor.
_target_: metriclab.mining.RandomMiner
per_anchor: 32
search:
  per_anchor: [1, 8, 32, 128]
