"""Proposers, which choose an image's boxes."""
