# @package _global_
# A posterior ensemble of a small LSTM: 13 samples of cold pSGLD. docs/bayesian.md has its figures.
defaults:
  - override /regions: whole
  - override /backbone: resnet18
  - override /generator: lstm
  - override /alignment: none
  - override /optimizer: psgld
  - override /decode: greedy

name: bayesian
model:
  width: 256
  word_width: 256
generator:
  hidden: 256
  dropout: 0.1
optimizer:
  lr: 3.0e-3
  temperature: 0.03
  prior_std: 0.2
  freeze: false  # a fixed preconditioner is unstable at high learning rates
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
