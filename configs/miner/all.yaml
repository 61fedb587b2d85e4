# Every pair and every triplet of the batch.
_target_: metriclab.mining.AllMiner
