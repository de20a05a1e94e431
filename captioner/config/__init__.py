"""The typed config schema, and the composition of configs with Hydra."""
