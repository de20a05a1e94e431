# @package _global_
# The best ranking with a sentence encoder that is trained from scratch.
defaults:
  - override /backbone: siglip2_embedded
  - override /projection: residual
  - override /encoder: gru
  - override /ranking_loss: contrastive
  - override /generator: none

name: alignment
model:
  width: 768
  word_width: 768
  word_std: 0.005
  feature_dropout: 0.1
vocabulary:
  auto_min_count: 2
encoder:
  hidden: 128
optimizer:
  lr: 1.0e-3
alignment:
  scale: 20.0
  beta: 0.3
  phrase_beta: 0.2
  rank_prior: 0.25
  area_prior: 0.1
objectives:
  ranking:
    weight: 1.0
loader:
  batch_size: 100
averaging:
  decay: 0.98
trainer:
  auto_epochs: 5
  min_steps: 200
  check_val_every_n_epoch: 5
