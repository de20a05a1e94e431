# @package _global_
# Alignment, whole-image captions and region captions, in one run and from captions alone.
defaults:
  - alignment
  - override /generator: gru
  - override /generator@describer: gru

name: end_to_end
model:
  share: false  # the generator's gradients would dominate the aligner's small word vectors
  word_std: 0.05
  aligner_word_std: 0.005
generator:
  hidden: 256
  tie: false
describer:
  hidden: 256
  dropout: 0.1
  tie: false
objectives:
  regions:
    tau: 0.02
    candidates: 2
loader:
  batch_size: 50
trainer:
  auto_epochs: 4
  min_steps: 400
