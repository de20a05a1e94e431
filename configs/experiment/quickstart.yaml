# @package _global_
# The default model, small enough to learn the built-in scenes in a minute on a laptop.
defaults:
  - override /regions: grid
  - override /backbone: resnet18

name: quickstart
data:
  train: 2000
model:
  width: 256
  word_width: 128
  feature_dropout: 0.1
encoder:
  hidden: 128
generator:
  hidden: 256
  dropout: 0.1
trainer:
  auto_epochs: 12
  check_val_every_n_epoch: 2
