# The score of Karpathy and Fei-Fei (2015): the sum of each word's maximum affinity over the regions.
defaults:
  - shared/space@_here_
  - _self_

kind: mrf
beta: 0.0
tau: 0.0
