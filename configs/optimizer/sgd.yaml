_target_: torch.optim.SGD
weight_decay: 1.0e-4
momentum: 0.9
