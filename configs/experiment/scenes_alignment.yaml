# @package _global_
# Learns which cell of a built-in scene each word means, from captions alone, in about a minute.
defaults:
  - override /regions: grid
  - override /backbone: resnet18
  - override /encoder: gru
  - override /ranking_loss: contrastive
  - override /generator: none

name: scenes_alignment
data:
  train: 1500
  val: 400
  test: 300
regions:
  size: 7
model:
  width: 64
  word_width: 64
  feature_dropout: 0.1
  context: false
encoder:
  hidden: 64
  gain: 1.0
alignment:
  scale: 15.0
  beta: 0.1
  phrase_beta: 0.3
  area_prior: -0.3  # a cell is more informative than the whole image
objectives:
  ranking:
    weight: 1.0
optimizer:
  lr: 5.0e-3
loader:
  batch_size: 30
trainer:
  auto_epochs: 14
  check_val_every_n_epoch: 14
