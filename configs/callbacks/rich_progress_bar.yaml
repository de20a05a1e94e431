rich_progress_bar:
  kind: pytorch_lightning.callbacks.RichProgressBar
  refresh_rate: 10  # redraws per second
