length_penalty: 1.0  # captions are compared by log-probability / length ** this
min_length: 1
max_length: auto  # tokens: enough for 99% of the training captions, and at least 20
block_ngrams: 0  # n blocks repeated n-grams; 0 blocks none
bf16: false  # faster where the hardware has it; a caption may then vary with its batch
