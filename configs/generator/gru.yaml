kind: gru
hidden: 512
dropout: 0.3
tie: true  # tie the output projection to the embedding
