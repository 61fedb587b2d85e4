# Pulls positive pairs together, and pushes negative pairs out to the margin.
_target_: metriclab.losses.ContrastiveLoss
default_miner: multi_similarity  # over all pairs, the pull on easy positives undoes a pretrained backbone
margin: 2.0  # centred embeddings of different classes start about 1.4 apart
search:
  margin: {low: 1.0, high: 2.0}
