# A table of photos and labels: CSV, JSON Lines or Parquet.
defaults: [_images, _self_]

_target_: metriclab.data.readers.csv.read_csv
root: ???
image_root: null  # the folder that paths are relative to; null: the table's own, or the one in it with the photos
path_column: path
label_column: label
split_column: split  # this and the next three are optional
group_column: group
camera_column: camera
box_columns: [x0, y0, x1, y1]
