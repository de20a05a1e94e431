# A dataset*.json in Karpathy's format, with restval in train. Layouts are in docs/data.md.
kind: karpathy
root: ???  # the file, or its directory
file: null  # the file, where the root holds several or none
images: null  # the image directory or their dataset's root, where they are not in the root
exclude: null  # a file that lists images to exclude, one per line
skip_bad: false  # skip, and count, images that are missing, unreadable or uncaptioned
verify: false  # open every image before any other work, and not only when it is extracted
