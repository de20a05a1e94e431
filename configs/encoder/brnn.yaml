# The bidirectional RNN of Karpathy and Fei-Fei (2015).
kind: brnn
hidden: 512
dropout: 0.1
