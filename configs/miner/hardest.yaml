# Each anchor's farthest positive with its nearest negative. On fine-grained classes it tends to collapse.
_target_: metriclab.mining.HardestMiner
