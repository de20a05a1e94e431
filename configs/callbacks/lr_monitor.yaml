lr_monitor:
  kind: pytorch_lightning.callbacks.LearningRateMonitor
