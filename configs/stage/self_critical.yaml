# @package _global_
# Raises a trained model's CIDEr. Set the data and init_from=RUN.
init_from: ???
objectives:
  caption:
    weight: 0.0
  self_critical:
    weight: 1.0
optimizer:
  lr: 1.0e-4
  weight_decay: 0.0
schedule:
  warmup_steps: 20
trainer:
  max_epochs: auto
  auto_epochs: 4
  min_steps: 100
