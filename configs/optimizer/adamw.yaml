_target_: metriclab.training.optimizers.AdamW
lr: auto  # the backbone's rate, or the head's if it alone trains
head_lr: auto  # the same as lr
loss_lr: auto  # for proxies, signatures and other weights of the loss
weight_decay: 1.0e-4
warmup: 0.05  # share of the steps
schedule: cosine  # or constant
