"""Devices, process groups, signals, logging, the process launcher and SLURM."""
