# @package _global_
# Keep the generator's weights at several steps, and predict with their ensemble. The samplers select this option.
snapshots:
  burn_in: 0.3  # the fraction of the run before the first snapshot
  every_n_epochs: 1.0
  budget_mb: 2000  # the maximum size of the snapshots in the run directory at any time
checkpoint:
  monitor: latest  # so that best.ckpt has every snapshot
