# Precomputed bottom-up features, which include their boxes: the regions group is not used.
kind: bottom_up
file: ???  # a TSV file, or a directory of TSV or npz files
count: null  # the maximum number of boxes per image; by default all
