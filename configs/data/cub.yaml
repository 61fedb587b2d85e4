# CUB-200-2011: birds 1 to 100 train, 101 to 200 test.
defaults: [_images, _self_]

_target_: metriclab.data.readers.cub.read_cub
root: ???
download: false
crop: false  # to each bird's box
