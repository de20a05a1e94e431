# The whole image and the highest-scoring boxes of torchvision's Faster R-CNN.
kind: faster_rcnn
name: fasterrcnn_resnet50_fpn_v2
weights: null  # a file with its state_dict; by default torchvision downloads its own
revision: null
count: 19
threshold: 0.05  # the minimum score of a box, so an image may have fewer than count
side: null  # the length to which the shorter side is resized; by default the model's own
crop: false  # true runs the backbone on each box's crop, as in Karpathy and Fei-Fei (2015)
