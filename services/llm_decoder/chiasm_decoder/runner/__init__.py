"""Runs a scheduled step on the device: the forward pass, the sampler and the drafter."""
