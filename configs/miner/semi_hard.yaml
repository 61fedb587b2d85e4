# Triplets with d(a,p) < d(a,n) < d(a,p) + margin. Of this margin and the loss's, the smaller decides.
_target_: metriclab.mining.SemiHardMiner
margin: 0.05
search:
  margin: {low: 0.01, high: 0.3, log: true}
