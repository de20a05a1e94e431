# A bidirectional GRU.
kind: gru
hidden: 256  # in each direction
gain: 0.02  # scales the hidden states, relative to the word vector
dropout: 0.1
