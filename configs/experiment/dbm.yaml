# @package _global_
# The multimodal deep Boltzmann machine alone: 20 epochs of pretraining, then joint training.
defaults:
  - override /regions: whole
  - override /backbone: siglip2
  - override /encoder: none
  - override /alignment: none
  - override /generator: none
  - override /boltzmann: dbm

name: dbm
optimizer:
  lr: 3.0e-3  # one cosine spans the stages, so joint training starts at a quarter of this
  weight_decay: 0.01
schedule:
  warmup_steps: 10
loader:
  batch_size: 100
trainer:
  auto_epochs: 30
  min_steps: 900  # shared by the four training stages
  check_val_every_n_epoch: 10
  gradient_clip_val: null
