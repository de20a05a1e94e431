# Synthetic images of coloured objects. They need no download.
kind: scenes
train: 800
val: 100
test: 100
size: 128  # the side in pixels
seed: 0
exclude: null  # a file that lists images to exclude, one per line
