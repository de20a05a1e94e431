# @package _global_
# The best ranking: SigLIP 2's two towers, frozen, with small trained adapters and the MRF over detected boxes.
defaults:
  - alignment
  - override /encoder: pretrained

name: alignment_pretrained
model:
  feature_dropout: 0.3
projection:
  centre: false
  box_weight: 0.3
encoder:
  hidden: 1024
  dropout: 0.2
alignment:
  scale: 65.0
  beta: 0.3
optimizer:
  lr: 4.0e-4
averaging:
  decay: null
loader:
  batch_size: 300  # with pretrained towers, a small batch has too few hard negative samples
trainer:
  auto_epochs: 3
  min_steps: 30
  check_val_every_n_epoch: 1
