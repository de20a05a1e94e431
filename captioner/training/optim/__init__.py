"""Optimizers and posterior samplers."""
