# The projection starts by whitening the within-class covariance of the backbone's features.
defaults: [linear, _self_]

_target_: metriclab.models.heads.WhiteningHead
fit_images: null
shrinkage: 0.1  # times the mean eigenvalue, added to each; more is gentler
