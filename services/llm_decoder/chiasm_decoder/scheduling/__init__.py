"""Decides which tokens each step computes, and owns the sequences. It imports no torch."""
