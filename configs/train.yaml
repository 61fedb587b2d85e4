defaults:
  - _self_
  - backbone: auto
  - head: whitening
  - loss: weighted_triplet
  - sampler: class_balanced
  - miner: auto  # after the sampler, which a miner may choose
  - distance: none
  - module: default
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - callbacks: none
  - evaluator: auto
  - logger: none
  - data: glyphs  # after the others, so that a data set can change their defaults
  - experiment: null

seed: 0
run_dir: null  # null: a new folder under runs/
time_limit: null  # such as 10m: the whole command ends about then, with the best model that fits
batch_size: 64  # over all devices
per_class: 4  # images of each class in a batch
memory: 0  # embeddings of earlier batches to compare each batch with
chunk_size: null  # embed so many images at a time, for a large batch in little memory
init_from: null  # a finished run whose weights to start from
keep_start: auto  # keep the starting model if no step beats it on validation: yes, except in a sweep
score_test: true

data:
  val_fraction: 0.2  # of the training classes; 0 trains on them all and keeps the last step
  test_fraction: 0.2  # of all classes, where the data has no split of its own
  split_seed: 0  # apart from `seed`, so that all seeds share one split
  fold: 0  # which block of classes is held out for validation
  detect_catch_all: true  # never hold out a label that is named like "unknown", or that dwarfs the others
  set_aside: []  # labels to leave out altogether

optimizer:
  lr: auto  # the backbone's learning rate, or the head's if it alone trains
  head_lr: auto  # the same as lr
  loss_lr: auto  # for proxies, signatures and other weights of the loss
  warmup: 0.05  # fraction of the steps, for the built-in schedulers
