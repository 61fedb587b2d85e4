# A table of photos and labels. Paths are relative to it.
defaults: [_images, _self_]

_target_: metriclab.data.readers.csv.read_csv
root: ???
path_column: path
label_column: label
split_column: split  # this and the next two are optional
group_column: group
box_columns: [x0, y0, x1, y1]
