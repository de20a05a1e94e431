# The score of the best alignment under a chain Markov random field (MRF).
defaults:
  - shared/space@_here_
  - _self_

kind: mrf
beta: 0.12  # the bonus for aligning adjacent words to one region; the best measured value is 0.015 times the scale
tau: 0.0
