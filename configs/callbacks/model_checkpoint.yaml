# Keeps further checkpoints in RUN/checkpoints, in the format of best.ckpt.
model_checkpoint:
  kind: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: val/CIDEr
  mode: max
  save_top_k: 3
  enable_version_counter: false  # a step that is repeated after a kill replaces its file
