# @package _global_
# Fine-tunes a pretrained vision-language model. See docs/vlm.md.
defaults:
  - override /vlm: lora
  - override /regions: whole
  - override /backbone: null
  - override /generator: null
  - override /encoder: none
  - override /alignment: none

name: vlm
backbone:
  kind: vlm
generator:
  kind: vlm
optimizer:
  lr: 4.0e-4
  weight_decay: 0.0
finetune:
  lr_factor: 0.05
loader:
  batch_size: 5
decode:
  length_penalty: 0.5
trainer:
  auto_epochs: 2
  min_steps: 40
  check_val_every_n_epoch: 2
