# The whole image and its boxes in a JSON file: {NAME: [[x0, y0, x1, y1], ...]} in pixels, or one of COCO's.
kind: file
file: ???
count: 19  # the maximum number of boxes per image
crop: false  # true runs the backbone on each box's crop, as in Karpathy and Fei-Fei (2015)
