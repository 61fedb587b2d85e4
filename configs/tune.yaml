defaults:
  - _self_
  - train

# Each loss and miner has its space under `search`. All methods of a -m sweep get the budget below.
tune:
  trials: 20  # the first has the defaults; pruned and failed ones count
  folds: 1  # disjoint blocks of validation classes that a trial is averaged over
  seeds: 3  # runs with the best settings, which alone score test
  lr_factor: 10  # optimizer.lr is searched from its usual value divided by this to multiplied by it
  prune: true  # stop a trial early if it is below the median
  workers: 1  # trials of one method at a time
