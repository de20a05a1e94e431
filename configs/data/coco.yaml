# COCO 2014 or 2017, with Karpathy's splits if dataset_coco.json is in the root. Layouts are in docs/data.md.
kind: coco
root: ???
year: null  # 2014 or 2017, where the root holds both
server: null  # val2014 or test2014: read only these images, as the split `server`, for COCO's evaluation server
exclude: null  # a file that lists images to exclude, one per line
skip_bad: false  # skip, and count, images that are missing, unreadable or uncaptioned
verify: false  # open every image before any other work, and not only when it is extracted
