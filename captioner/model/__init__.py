"""Assembly of the configured components into one model."""
