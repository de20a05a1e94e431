"""Layers, losses and device-specific kernels that several models share."""
