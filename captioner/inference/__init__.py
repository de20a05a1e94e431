"""Inference with a trained model: captions, search, tags and uncertainty."""
