# A small CNN on the pooled map of backbone=kmeans, trained with the rest of the model.
kind: convnet
grid: 9  # must equal backbone.grid
filters: 64
