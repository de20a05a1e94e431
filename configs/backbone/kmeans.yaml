# Filters learned from the training images by spherical k-means. It needs no download.
kind: kmeans
size: 68  # the side, in pixels, of the square to which images are resized
patch: 6
filters: 128
threshold: 0.25
grid: 9
