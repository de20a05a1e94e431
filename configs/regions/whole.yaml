# The whole image alone.
kind: whole
crop: false  # true runs the backbone on each box's crop, as in Karpathy and Fei-Fei (2015)
