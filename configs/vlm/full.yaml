# Trains the pretrained weights themselves, at finetune.lr_factor times optimizer.lr.
defaults:
  - shared/model@_here_
  - _self_

kind: full
