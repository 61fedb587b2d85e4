# Triplets with d(a,p) < d(a,n) < d(a,p) + margin.
_target_: metriclab.mining.SemiHardMiner
margin: 0.2
search:
  margin: {low: 0.05, high: 0.5}
