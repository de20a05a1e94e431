# @package _global_
# The modality-biased log-bilinear model, on the best backbone.
defaults:
  - override /regions: whole
  - override /backbone: siglip2
  - override /generator: mlbl_b
  - override /alignment: none

name: mlbl_b
model:
  width: 256
  word_width: 256
  word_std: 0.1
  feature_dropout: 0.2
optimizer:
  lr: 3.0e-3
  weight_decay: 0.1
schedule:
  final: 0.1
averaging:
  decay: 0.99
decode:
  beam_size: 5
  length_penalty: 0.5
trainer:
  auto_epochs: 5
  check_val_every_n_epoch: 5
