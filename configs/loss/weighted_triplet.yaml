# The triplet hinge, averaged over the triplets that violate the margin.
_target_: metriclab.losses.WeightedTripletLoss
default_miner: all
margin: 0.2
search:
  margin: {low: 0.05, high: 0.5}
