# The backbone's features plus a linear projection initialized near 0. model.width must equal their width.
kind: residual
centre: true
box_weight: 0.5
