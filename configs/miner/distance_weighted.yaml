# One negative for each positive pair, drawn against the density of distances on the sphere.
_target_: metriclab.mining.DistanceWeightedMiner
cutoff: 1.3  # nearer negatives are all equally likely; with less, the very nearest takes every draw
max_distance: 1.5
search:
  cutoff: {low: 0.5, high: 1.4}
