# A bidirectional LSTM.
kind: lstm
hidden: 256  # in each direction
gain: 0.02  # scales the hidden states, relative to the word vector
dropout: 0.1
