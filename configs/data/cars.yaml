# Stanford Cars, in any of its three layouts: cars 1 to 98 train, 99 to 196 test.
defaults: [_images, _self_]

_target_: metriclab.data.readers.cars.read_cars
root: ???
crop: false  # to each car's box
