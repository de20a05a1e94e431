"""Data sets: readers, split assignment, validation and batching."""
