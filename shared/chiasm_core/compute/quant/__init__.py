"""Quantised weights: their layouts in memory and in checkpoints."""
