# Pooling, a linear projection and L2 normalisation.
_target_: metriclab.models.heads.LinearHead
pooling: native  # the backbone's own; or avg, max, avg_max, gem, second_order
dim: auto  # the backbone's width, up to 512
frozen: false
fit_images: 512  # training images whose mean the projection starts by removing; 0: none, null: all
