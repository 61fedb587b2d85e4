# A search run by Weights & Biases: `wandb sweep THIS_FILE`, then `wandb agent SWEEP_ID` on each machine.
# Put your data's overrides into the command. Runs are chosen on validation, and none scores test.
project: metriclab
method: bayes
run_cap: 20
metric:
  name: best_val/map@r
  goal: maximize
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 3.0e-4, max: 3.0e-2}
  loss.margin: {distribution: uniform, min: 0.05, max: 0.5}
  miner: {values: [all, random, semi_hard]}
command:
  - ${env}
  - metriclab
  - train
  - data=glyphs
  - loss=weighted_triplet
  - logger=wandb
  - score_test=false
  - ${args_no_hyphens}
