# @package _global_
# The deep belief net, fine-tuned by contrastive wake-sleep.
defaults:
  - shared/machine
  - _self_

boltzmann:
  kind: dbn
  gibbs_steps: 1  # in the top RBM, between the wake and sleep phases
