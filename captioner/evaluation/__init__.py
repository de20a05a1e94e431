"""Evaluates a model on a split, and manages the result files."""
