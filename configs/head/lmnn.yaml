# The projection starts as the LMNN map of the backbone's features.
defaults: [linear, _self_]

_target_: metriclab.models.heads.LMNNHead
fit_images: null
n_neighbors: 3
mu: 0.5
max_iter: [4, 1, 10]  # of a list, the best on validation; with no validation, the first
