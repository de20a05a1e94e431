# @package _global_
# A usable model in the least time, for testing a dataset or an idea.
defaults:
  - override /regions: grid
  - override /backbone: siglip2
  - override /generator: gru
  - override /alignment: none
  - override /decode: greedy

name: sprint
model:
  width: 256
  word_width: 256
  word_std: 0.05
generator:
  hidden: 256
  dropout: 0.1
optimizer:
  lr: 4.0e-3
  weight_decay: 0.2
schedule:
  warmup_steps: 30
  final: 0.3
averaging:
  decay: 0.99
loader:
  batch_size: 25
trainer:
  auto_epochs: 6
