# @package _global_
# Karpathy and Fei-Fei, "Deep Visual-Semantic Alignments" (2015). docs/results.md lists where this departs from it.
defaults:
  - override /backbone: vgg16
  - override /optimizer: rmsprop
  - override /optimizer@aligner_optimizer: sgd

name: karpathy2015
model:
  share: false
  context: false
  width: 1000
  word_std: 0.03
  aligner_word_std: 1.0  # SGD needs inputs of this magnitude
encoder:
  hidden: 300
alignment:
  beta: 0.0
  normalise: false
  scale: 0.02
generator:
  dropout: 0.5
  image_every_step: false
objectives:
  ranking:
    weight: 0.02
optimizer:
  lr: 1.0e-3
  weight_decay: 1.0e-5
aligner_optimizer:
  lr: 0.03
loader:
  batch_size: 20  # 100 pairs
trainer:
  auto_epochs: 12
  check_val_every_n_epoch: 4
  gradient_clip_val: 5.0
  gradient_clip_algorithm: value
decode:
  beam_size: 7
  length_penalty: 0.6
checkpoint:
  monitor: Bleu_4
