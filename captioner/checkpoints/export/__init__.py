"""A model as a directory to share: safetensors, JSON and a model card."""
