# The whole image and DETR's highest-scoring boxes.
kind: detector
name: facebook/detr-resnet-50
revision: null
count: 19
# DETR runs at the image's own size, with the shorter side clamped to this range.
min_side: 384
max_side: 800
crop: false  # true runs the backbone on each box's crop, as in Karpathy and Fei-Fei (2015)
