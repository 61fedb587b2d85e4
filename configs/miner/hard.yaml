# Every triplet in the wrong order: d(a,n) < d(a,p).
_target_: metriclab.mining.HardMiner
