# One SLURM array for the sweep: metriclab train -m hydra/launcher=slurm hydra.launcher.partition=gpu ...
# A job that is pre-empted or runs out of time saves, goes back into the queue, and resumes.
defaults: [submitit_slurm, _self_]

gpus_per_node: ${trainer.devices}  # null on a cluster without GPUs
tasks_per_node: 1  # a run starts the processes for its devices itself
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
signal_delay_s: 120  # before the time limit, to finish the step and save
max_num_timeout: 10
array_parallelism: 32
stderr_to_stdout: true
