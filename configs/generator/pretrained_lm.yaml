# A causal language model from the Hugging Face hub or a directory, with its own tokenizer.
kind: pretrained_lm
name: distilbert/distilgpt2
prefix: 8  # the number of prefix vectors that encode the image
frozen: true
dropout: 0.1
