"""Runs a scheduled step on the device: the forward pass and the sampler."""
