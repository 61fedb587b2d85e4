# What all image data sets share.
image_size: auto  # what the backbone expects, up to 224, or smaller photos' own size, rounded up
train_images: null  # train on a sample of so many, spread over the classes
train_size: null  # the most px for training images, since smaller ones make a step cheaper
resize: squash  # the whole picture; or crop, for the centre square that the weights were tested on
skip_broken: false
cache_features: true  # keep what the untrained backbone gives on disk
cache_tokens: auto  # keep what a transformer's fixed blocks give too, if under 4 GB; then no crops or flips
augmentation:
  _target_: metriclab.data.transforms.Augmentation
  min_area: 0.8  # the smallest random crop; long runs can take more
  max_aspect: 1.33
  flip: true
transform: null  # a _target_ that is called on each training photo, as a PIL image, before the augmentation
revision: 2  # of the decoder and the poolings; runs of format 1 have 1
