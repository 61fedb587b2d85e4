# Caffe's EuclideanLoss as a pull to learned class centres. It never pushes: use it as a term of loss=sum.
_target_: metriclab.losses.CaffeEuclideanLoss
default_miner: none
num_classes: auto
embedding_dim: auto
