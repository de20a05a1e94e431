# @package _global_
# `fast`, scaled up for COCO on a GPU. It has not been run at full size, so its settings are a starting point.
defaults:
  - fast
  - override /data: coco

name: coco
regions:
  size: 7
model:
  width: 512
  word_width: 512
generator:
  hidden: 512
  layers: 4
  heads: 8
  expansion: 4
optimizer:
  lr: 5.0e-4
schedule:
  warmup_steps: 2000
averaging:
  decay: 0.999
loader:
  batch_size: 100
  workers: 4
  pin_memory: true
trainer:
  auto_epochs: 15
  check_val_every_n_epoch: 1
