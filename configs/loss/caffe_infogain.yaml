# Caffe's InfogainLoss on a linear classifier. Give a matrix or a smoothing; with neither, smoothing is 0.1.
_target_: metriclab.losses.CaffeInfogainLoss
default_miner: none
num_classes: auto
embedding_dim: auto
scale: 8.0
smoothing: null
matrix: null  # a .npy or text file, training classes × training classes
search:
  scale: {low: 2, high: 32, log: true}
