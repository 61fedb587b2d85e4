# A linear warm-up, then half a cosine down to zero.
_target_: metriclab.training.schedules.cosine
total_steps: auto
warmup: ${optimizer.warmup}
