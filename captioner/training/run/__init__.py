"""A run directory: its identity, its saved progress and its logs."""
