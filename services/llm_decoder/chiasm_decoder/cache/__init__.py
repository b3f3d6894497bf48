"""Bookkeeping for the paged KV cache and the recurrent states. It imports no torch."""
