_target_: metriclab.training.settings.TrainerSettings
max_steps: auto  # 8 passes over the training images, from 100 to 10,000 steps
val_every: auto  # five times a run
log_every: 10
checkpoint_minutes: 2
accelerator: auto  # a GPU if there is one; or cpu, gpu, mps
devices: 1  # on each node
num_nodes: 1
precision: auto  # 16 bits where the hardware is fast at it; or 32, bf16, 16
sync_batch_norm: false
workers: auto  # processes that decode images: none on a CPU, up to 8 for a GPU
