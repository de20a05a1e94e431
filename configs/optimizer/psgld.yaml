defaults:
  - shared/posterior@_here_
  - _self_

kind: psgld
lr: 1.0e-3
decay: 0.99  # of the running mean of squared gradients
damping: 1.0e-5
freeze: true  # fix that mean after burn-in, as exact sampling needs; false tolerates a higher learning rate
