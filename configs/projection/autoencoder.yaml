# Initialized as the encoder of a sparse, weight-decayed auto-encoder of the training images' features.
kind: autoencoder
linear: false  # true drops the sigmoid and the sparsity term
sparsity: 0.1  # the target mean activation of each unit
sparsity_weight: 5.0
weight_decay: 3.0e-3
images: 3000  # the maximum number of images that it is fitted on
steps: 1000
lr: 5.0e-3
