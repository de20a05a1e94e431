# @package _global_
# The best cross-entropy model that trains on Flickr8k in minutes on 2 cores.
defaults:
  - override /regions: grid
  - override /backbone: siglip2
  - override /generator: transformer
  - override /alignment: none
  - override /rerank: consensus

name: fast
model:
  width: 384
  word_width: 384
  word_std: 0.05
  feature_dropout: 0.0
  context: false
objectives:
  caption:
    label_smoothing: 0.1
optimizer:
  lr: 1.0e-3
  weight_decay: 0.05
schedule:
  final: 0.3  # weight averaging replaces a small final learning rate
averaging:
  decay: 0.995
loader:
  batch_size: 25
decode:
  beam_size: 10
  length_penalty: 0.5
trainer:
  auto_epochs: 12
  check_val_every_n_epoch: 4
