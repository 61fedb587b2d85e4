# Each anchor's farthest positive with its nearest negative.
_target_: metriclab.mining.HardMiner
