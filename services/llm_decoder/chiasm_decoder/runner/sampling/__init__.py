"""Turns logits into tokens: on the host, on the device, and under a grammar."""
