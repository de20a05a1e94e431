# A log-bilinear model in which the image also gates the factors of the word embedding.
kind: mlbl_f
context: 5  # the number of preceding words
hidden: ${model.word_width}  # the number of factors
dropout: 0.1
