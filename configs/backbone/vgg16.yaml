# VGG-16's fc7, as in Karpathy and Fei-Fei (2015).
kind: vgg
name: timm/vgg16.tv_in1k
pretrained: true
revision: null
