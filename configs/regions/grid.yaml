# The whole image and size x size equal cells.
kind: grid
size: 4
crop: false  # true runs the backbone on each box's crop, as in Karpathy and Fei-Fei (2015)
