# @package _global_
# `bayesian` with no noise: as many checkpoints of RMSprop, on the same schedule.
defaults:
  - override /regions: whole
  - override /backbone: resnet18
  - override /generator: lstm
  - override /alignment: none
  - override /optimizer: rmsprop
  - override /snapshots: thinned
  - override /decode: greedy

name: bayesian_control
model:
  width: 256
  word_width: 256
generator:
  hidden: 256
  dropout: 0.1
optimizer:
  lr: 3.0e-3
  eps: 1.0e-5
  weight_decay: 7.0e-5  # equivalent to the prior, on Flickr8k
schedule:
  final: 1.0  # a constant learning rate
snapshots:
  burn_in: 0.33
  every_n_epochs: 1
loader:
  batch_size: 30
checkpoint:
  monitor: latest
trainer:
  auto_epochs: 18
  check_val_every_n_epoch: 18
