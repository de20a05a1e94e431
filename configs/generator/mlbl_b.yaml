# A log-bilinear model in which the image shifts the predicted vector.
kind: mlbl_b
context: 5  # the number of preceding words
hidden: ${model.word_width}  # the width of the predicted word vector
dropout: 0.1
