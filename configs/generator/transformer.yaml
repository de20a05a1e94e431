kind: transformer
hidden: 384
layers: 2
heads: 4
expansion: 2  # the feed-forward block's width, as a multiple of the hidden width
dropout: 0.1
tie: true
