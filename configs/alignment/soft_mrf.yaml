# The chain Markov random field (MRF) of alignment=mrf, with a log-sum-exp over all alignments.
defaults:
  - shared/space@_here_
  - _self_

kind: mrf
beta: 0.12
tau: 0.03
