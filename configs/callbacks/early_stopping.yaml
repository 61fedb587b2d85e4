early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/map@r
  mode: max
  patience: 2  # validations, of which trainer.val_every=auto gives five
  min_delta: 0.0
