# @package _global_
# A run of a few seconds with no download, to test a cluster's setup. Its model is not usable.
defaults:
  - override /regions: grid
  - override /backbone: untrained

name: tiny
data:
  train: 40
  val: 10
  test: 10
regions:
  size: 2
model:
  width: 32
  word_width: 32
encoder:
  hidden: 32
generator:
  hidden: 32
vocabulary:
  min_count: 1
loader:
  batch_size: 10
trainer:
  auto_epochs: 2
  min_steps: null
  log_every_n_steps: 1
