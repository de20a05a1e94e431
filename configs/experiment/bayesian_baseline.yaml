# @package _global_
# The baseline for `bayesian`: its LSTM under RMSprop with dropout, stopped on validation perplexity.
defaults:
  - override /regions: whole
  - override /backbone: resnet18
  - override /generator: lstm
  - override /alignment: none
  - override /optimizer: rmsprop
  - override /decode: greedy

name: bayesian_baseline
model:
  width: 256
  word_width: 256
generator:
  hidden: 256
  dropout: 0.3
optimizer:
  lr: 3.0e-3
  weight_decay: 5.0e-5
loader:
  batch_size: 30
checkpoint:
  monitor: perplexity
trainer:
  auto_epochs: 10
  check_val_every_n_epoch: 2
