"""Backbones, which compute the features of an image and of its boxes."""
