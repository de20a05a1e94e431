# Cross-entropy over the positive pair and its negative samples.
kind: contrastive
temperature: 1.0
