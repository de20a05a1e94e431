"""Stochastic-gradient MCMC samplers as torch optimizers, and snapshots of the sampled weights."""
