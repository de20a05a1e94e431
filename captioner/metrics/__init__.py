"""Metrics for captions and retrieval. No module here imports torch."""
