# Trains low-rank adapters on the linear layers.
defaults:
  - shared/model@_here_
  - _self_

kind: lora
lora_rank: 16
lora_alpha: 32.0
lora_dropout: 0.0
