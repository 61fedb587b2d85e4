# The triplet hinge, averaged over the triplets that violate the margin.
_target_: metriclab.losses.WeightedTripletLoss
default_miner: all
margin: 0.1
search:
  margin: {low: 0.02, high: 0.4, log: true}
