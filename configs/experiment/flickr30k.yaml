# @package _global_
# `fast`, scaled up for Flickr30k. It has not been run at full size, so its settings are a starting point.
defaults:
  - fast
  - override /data: flickr30k

name: flickr30k
generator:
  layers: 3
schedule:
  warmup_steps: 500
averaging:
  decay: 0.998
loader:
  batch_size: 50
trainer:
  auto_epochs: 12
  check_val_every_n_epoch: 1
