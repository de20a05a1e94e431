"""Training: the Lightning module, its objectives, optimizers and callbacks, and the run directory."""
