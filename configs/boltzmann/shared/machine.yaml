# @package _global_
boltzmann:
  components: 256  # principal components of the features
  whitening: 0.5  # each is divided by its standard deviation to this power
  spread: 1.5  # their root mean square, relative to the Gaussian units' standard deviation of 1
  hidden: 1024  # units in each of m1, m2, t1 and t2
  joint: 2048
  activity: 0.2  # a hidden unit's activation probability at zero input
  inference_steps: 1  # mean-field iterations after the first pass, when a modality is missing
objectives:
  boltzmann:
    kind: boltzmann
    weight: 1.0
    pretraining: [6, 6, 8]  # epochs of the bottom, middle and top RBMs; the rest of the run is joint training
    cd_steps: 1
    prediction: 3.0  # in joint training, the weight of inferring each modality from the other
