# The projection starts by whitening the within-class covariance of the backbone's features.
defaults: [linear, _self_]

_target_: metriclab.models.heads.WhiteningHead
fit_images: 2048
# Times the mean eigenvalue, added to each. Of a list, the best on validation; with no validation, the first.
shrinkage: [1, 0.1, 0.3, 3, 10, 100]
