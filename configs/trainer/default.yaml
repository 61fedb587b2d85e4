# Any other argument of Lightning's Trainer can be added, as in +trainer.detect_anomaly=true.
max_steps: auto  # 8 epochs, from 100 to 10,000 steps
max_epochs: null  # of this and max_steps, the sooner counts
max_time: null  # DD:HH:MM:SS; the run then validates, scores and finishes
val_every: auto  # five times a run
log_every: 10
checkpoint_minutes: 2
keep_checkpoint: false  # once the run has finished
gradient_clip_val: null
accumulate_grad_batches: 1
accelerator: auto  # a GPU if there is one; or cpu, gpu, mps
devices: 1  # on each node
num_nodes: 1
precision: auto  # 16 bits where the hardware is fast at it; or 32, bf16, 16
sync_batch_norm: false
workers: auto  # processes that decode images: none on a CPU, up to 8 for a GPU
profiler: null  # simple, advanced or pytorch; it writes fit-profile.txt in the run folder
