# A log-bilinear language model. It ignores the image: the baseline for mlbl_b and mlbl_f.
kind: lbl
context: 5  # the number of preceding words
hidden: ${model.word_width}  # the width of the predicted word vector
dropout: 0.1
