# One folder of photos for each class, optionally inside train, val and test.
defaults: [_images, _self_]

_target_: metriclab.data.readers.folder.read_folder
root: ???
label_depth: null  # of nested folders, how many levels make the label; -1: the last; null: all
