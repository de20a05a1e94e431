# Flickr8k, with its official split lists. Layouts are in docs/data.md.
kind: flickr8k
root: ???
exclude: null  # a file that lists images to exclude, one per line
skip_bad: false  # skip, and count, images that are missing, unreadable or uncaptioned
verify: false  # open every image before any other work, and not only when it is extracted
