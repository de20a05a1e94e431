# The multimodal RNN of Karpathy and Fei-Fei (2015).
kind: multimodal_rnn
hidden: 512
dropout: 0.3
image_every_step: true  # false inputs the image at the first step only
start_word: null  # a word, such as "the", whose vector is the first input
