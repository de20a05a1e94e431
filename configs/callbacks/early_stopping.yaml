# Any other option of the class may be added, as in +callbacks.early_stopping.min_delta=0.01.
early_stopping:
  kind: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/CIDEr
  mode: max
  patience: 3
