defaults:
  - /snapshots/thinned@_global_

temperature: 1.0  # 1 samples the posterior; lower values sharpen it
prior_std: 0.1  # of the Gaussian prior on each weight of a matrix
bias_prior_std: 10.0  # of the Gaussian prior on biases and normalization weights
