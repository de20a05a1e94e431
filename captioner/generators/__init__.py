"""Caption generators, one module per model."""
