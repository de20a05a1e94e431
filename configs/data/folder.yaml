# Your own directory: photo.jpg with photo.txt, or Hugging Face's metadata.csv or metadata.jsonl. See docs/own-data.md.
kind: folder
root: ???
image_column: null  # default: a conventional name, such as image or file_name
caption_column: null  # default: a conventional name, such as caption or text
split_column: null  # default: split, if there is one; none ignores it and generates the splits
prompt_column: null  # each image's prompt, for a vision-language model
val_share: 0.1  # the fraction of the images, if the splits are generated
test_share: 0.1
seed: 0  # of the generated splits
exclude: null  # a file that lists images to exclude, one per line
skip_bad: false  # skip, and count, images that are missing, unreadable or uncaptioned
verify: true  # open every image before any other work, and not only when it is extracted
