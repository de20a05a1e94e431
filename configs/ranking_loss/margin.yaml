# The loss of Karpathy and Fei-Fei (2015): a hinge loss, summed over the negative samples.
kind: margin
margin: 1.0
