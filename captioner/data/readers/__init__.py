"""Data set readers, one module per format."""
