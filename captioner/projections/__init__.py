"""Projections from backbone features to the embedding space of the model."""
