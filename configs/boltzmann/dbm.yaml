# @package _global_
# The multimodal deep Boltzmann machine.
defaults:
  - shared/machine
  - _self_

boltzmann:
  kind: dbm
  mean_field_steps: 3  # with both modalities clamped
  chains: 100  # persistent, over all processes
  gibbs_steps: 1  # per training step
  restart: 0.2  # the probability, at each step, that a chain restarts from a training example
