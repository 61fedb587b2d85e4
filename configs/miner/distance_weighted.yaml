# One negative for each positive pair, drawn against the density of distances on the sphere.
_target_: metriclab.mining.DistanceWeightedMiner
cutoff: 0.5
max_distance: 1.4
search:
  cutoff: {low: 0.3, high: 1.0}
